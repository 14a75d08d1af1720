"""The interface that each framework's adapter implements, with its defaults."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from .. import _native

# A dense array's shape, its strides in elements, and what `Target.dtype` gave.
Spec = tuple[tuple[int, ...], tuple[int, ...], Any]
# Newly allocated arrays, and their addresses.
Made = tuple[list[Any], list[int]]


class Target(Protocol):
    """Allocates the arrays that a transfer fills."""

    # Whether it can allocate layouts other than row-major.
    keeps_order: bool

    def dtype(self, name: str) -> Any: ...
    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made: ...


class Framework:
    """An adapter. As a `Target`, it allocates on the GPU.

    An export is an array in a form that the native module reads (see `view.rs`), or `None` if the
    framework has to copy that array itself.
    """

    name: str
    on_host: Target
    keeps_order = True
    # Whether it can convert its own GPU arrays, make them dense and move them.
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

    def upload_stream(self, gpu: int) -> "UploadStream":
        return UploadStream(self, gpu)

    def dtype_name(self, array: Any) -> str:
        return str(getattr(array, "dtype", ""))

    def gpu_of(self, array: Any) -> int | None:
        return None

    def host_address(self, array: Any) -> object:
        """A host array's address, as a number or an export. Its elements are not read."""
        return None

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return [None] * len(arrays)

    def export_detached(self, arrays: list[Any]) -> list[Any]:
        """Like `export_from_host`, for a copy on another thread while the program continues."""
        return self.export_from_host(arrays)

    def export_from_gpu(self, arrays: list[Any], gpu: int) -> list[Any]:
        """The exported arrays must be ready in the order of `stream`."""
        return [None] * len(arrays)

    def export_to_fill(self, array: Any) -> object:
        return None

    def fill(self, out: Any, array: Any) -> bool:
        """Copies into `out` if only the framework can do so, and returns whether it did."""
        return False

    def plain(self, array: Any) -> Any:
        """The array's values, without gradients."""
        return array

    def keep_unpacked(self, array: Any) -> Any:
        """What `pack` gives for a host array that busway does not copy."""
        raise TypeError(f"this {type(array).__name__} is no plain, dense array. Make it one first")

    def dense(self, array: Any) -> Any:
        return array

    def astype(self, array: Any, name: str) -> Any:
        raise TypeError("this array is on a GPU already. Narrow it with a framework")

    def move(self, array: Any, gpu: int) -> Any:
        """The framework's own H2D or peer copy, for an array that busway does not copy."""
        if self.gpu_of(array) != gpu:
            raise ValueError(f"busway cannot move this {type(array).__name__} to GPU {gpu}")
        return array

    def snapshot(self, array: Any) -> Any:
        """Copies an array that its producer might overwrite."""
        return array

    def fetch(self, array: Any) -> Any:
        """The framework's own D2H copy, for an array that busway does not copy."""
        raise TypeError(f"busway cannot read this {type(array).__name__} through DLPack")


class UploadStream:
    """The side stream on which `prefetch` uploads a framework's arrays.

    `record_stream` and `record_event` run on the caller's thread, and the rest on the prefetch one.
    """

    def __init__(self, framework: Framework, gpu: int) -> None:
        self.framework, self.gpu = framework, gpu
        self.keeps_order, self.dtype = framework.keeps_order, framework.dtype
        self.stream = _native.own_stream(gpu)
        # The last upload, whose arrays are kept alive until it has finished.
        self.in_flight: InFlightUpload | None = None

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        """Allocates memory that no queued work uses, except work on `stream`."""
        return self.framework.empty(gpu, specs)

    def upload(self, exports: list[Any], narrowing: _native.Narrowing) -> tuple[list[Any], bool]:
        arrays, has_skipped = _native.upload(exports, self, self.gpu, self.stream, narrowing)
        done = _native.Event(self.gpu, self.stream)
        self.wait()
        self.in_flight = InFlightUpload(
            self, done, [array for array in arrays if array is not None]
        )
        return arrays, has_skipped

    def wait(self) -> None:
        if self.in_flight:
            self.in_flight.done.wait()
            self.in_flight = None

    def record_stream(self, arrays: list[Any]) -> None:
        """Keeps their memory from being reused before the current stream is done with it."""

    def record_event(self) -> _native.Event | None:
        stream = self.framework.stream(self.gpu)
        return None if stream is None else _native.Event(self.gpu, stream)


class InFlightUpload(NamedTuple):
    upload_stream: UploadStream
    done: _native.Event
    arrays: list[Any]
