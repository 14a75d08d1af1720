"""What an adapter does. The defaults suit a framework that has nothing special to say."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from .. import _native

# A packed array's shape, its strides in elements, and what `Target.dtype` gave.
Spec = tuple[tuple[int, ...], tuple[int, ...], Any]
# Arrays, and their addresses.
Made = tuple[list[Any], list[int]]


class Target(Protocol):
    """Allocates the arrays that a transfer fills."""

    # Whether it takes strides other than row by row.
    keeps_order: bool

    def dtype(self, name: str) -> Any: ...
    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made: ...


class Framework:
    """As a `Target` it allocates on the GPU. An export is what `view.rs` reads, or `None`."""

    name: str
    on_host: Target
    keeps_order = True
    # Whether it can narrow, pack and move its own GPU arrays.
    can_compute = False

    def dtype(self, name: str) -> Any:
        return name

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        return _native.allocate(gpu, specs)

    def current_gpu(self) -> int:
        return _native.current_gpu()

    def stream(self, gpu: int) -> int | None:
        """The current stream, or `None` to use busway's own and wait for it."""
        return None

    def uses_streams(self) -> bool:
        """Whether it may have queued work on the stream that `stream` gives."""
        return False

    def thread_state(self) -> AbstractContextManager[object]:
        """Gives this thread's GPU, streams and modes to the thread that enters it."""
        return nullcontext()

    def is_bound_to_thread(self) -> bool:
        """Whether this thread has state that `thread_state` cannot pass on."""
        return False

    def is_symbolic(self) -> bool:
        """Whether its arrays are being traced, so that their values may not be read."""
        return False

    def lane(self, gpu: int) -> "Lane":
        return Lane(self, gpu)

    def dtype_name(self, array: Any) -> str:
        return str(getattr(array, "dtype", ""))

    def gpu_of(self, array: Any) -> int | None:
        return None

    def host_address(self, array: Any) -> object:
        """Where a host array lies, as a number or an export. Its elements are not read."""
        return None

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return [None] * len(arrays)

    def export_apart(self, arrays: list[Any]) -> list[Any]:
        """As `export_from_host`, for a copy during which their owner runs on."""
        return self.export_from_host(arrays)

    def export_from_gpu(self, arrays: list[Any], gpu: int) -> list[Any]:
        """They must be ready in the order of `stream`."""
        return [None] * len(arrays)

    def export_to_fill(self, array: Any) -> object:
        return None

    def fill(self, out: Any, array: Any) -> bool:
        """Makes a copy that only the framework can make, and says whether this was one."""
        return False

    def plain(self, array: Any) -> Any:
        """Its values alone, without gradients."""
        return array

    def keep_unpacked(self, array: Any) -> Any:
        """What `pack` gives for a host array that busway does not copy."""
        raise TypeError(f"this {type(array).__name__} is no plain, dense array. Make it one first")

    def packed(self, array: Any) -> Any:
        return array

    def astype(self, array: Any, name: str) -> Any:
        raise TypeError("this array is on a GPU already. Narrow it with a framework")

    def move(self, array: Any, gpu: int) -> Any:
        """For an array that busway does not copy."""
        if self.gpu_of(array) != gpu:
            raise ValueError(f"busway cannot move this {type(array).__name__} to GPU {gpu}")
        return array

    def snapshot(self, array: Any) -> Any:
        """A copy, of an array that its producer might refill."""
        return array

    def fetch(self, array: Any) -> Any:
        """For an array that busway does not copy."""
        raise TypeError(f"busway cannot read this {type(array).__name__} through DLPack")


class Lane:
    """Prefetches for a framework. All but `hand_over` and `mark_use` run on the feeding thread."""

    def __init__(self, framework: Framework, gpu: int) -> None:
        self.framework, self.gpu = framework, gpu
        self.keeps_order, self.dtype = framework.keeps_order, framework.dtype
        self.stream = _native.own_stream(gpu)
        # The last upload, whose arrays are held until it has landed.
        self.sent: Sent | None = None

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        """Memory that no queued work uses, apart from that on `stream`."""
        return self.framework.empty(gpu, specs)

    def upload(self, exports: list[Any], narrowing: _native.Narrowing) -> tuple[list[Any], bool]:
        arrays, has_gaps = _native.upload(exports, self, self.gpu, self.stream, narrowing)
        landing = _native.Event(self.gpu, self.stream)
        self.settle()
        self.sent = Sent(self, landing, [array for array in arrays if array is not None])
        return arrays, has_gaps

    def settle(self) -> None:
        if self.sent:
            self.sent.landing.wait()
            self.sent = None

    def hand_over(self, arrays: list[Any]) -> None:
        """Keeps their memory from being reused before the current stream is done with it."""

    def mark_use(self) -> _native.Event | None:
        stream = self.framework.stream(self.gpu)
        return None if stream is None else _native.Event(self.gpu, stream)


class Sent(NamedTuple):
    lane: Lane
    landing: _native.Event
    arrays: list[Any]
