"""The adapter for CuPy."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy

from .. import _native
from .base import Framework, Made, Spec, UploadStream
from .for_numpy import Numpy, dtype_named, empty_in

# DLPack's number for a consumer that is on the producer's own stream.
_NO_WAIT = -1


def _capsule(array: Any) -> object:
    try:
        return array.__dlpack__(stream=_NO_WAIT)
    except (BufferError, ValueError):
        return None


class Adapter(Framework):
    name = "cupy"
    on_host = Numpy()
    can_compute = True

    def dtype(self, name: str) -> Any:
        return dtype_named(name)

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        with cupy.cuda.Device(gpu):
            arrays = [empty_in(cupy, spec) for spec in specs]
        return arrays, [array.data.ptr for array in arrays]

    def current_gpu(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def uses_streams(self) -> bool:
        return True

    def thread_state(self) -> AbstractContextManager[object]:
        gpus = range(cupy.cuda.runtime.getDeviceCount())
        streams = [(gpu, cupy.cuda.get_current_stream(gpu)) for gpu in gpus]
        # A default stream belongs to no GPU, and choosing its GPU would start a context there.
        chosen = [(gpu, stream) for gpu, stream in streams if stream.device_id == gpu]
        return _using([*chosen, streams[self.current_gpu()]], cupy.cuda.get_allocator())

    def upload_stream(self, gpu: int) -> UploadStream:
        return _UploadStream(self, gpu)

    def gpu_of(self, array: Any) -> int:
        return int(array.device.id)

    def export_from_gpu(self, arrays: list[Any], gpu: int) -> list[Any]:
        with cupy.cuda.Device(gpu):
            return list(map(_capsule, arrays))

    def dense(self, array: Any) -> Any:
        with array.device:
            is_packed = array.flags.c_contiguous or _native.is_packed(_capsule(array))
            return array if is_packed else array.copy("K")

    def astype(self, array: Any, name: str) -> Any:
        with array.device:
            return array.astype(dtype_named(name))

    def move(self, array: Any, gpu: int) -> Any:
        with cupy.cuda.Device(gpu):
            return cupy.asarray(array)

    def snapshot(self, array: Any) -> Any:
        with array.device:
            return array.copy("K")

    def fetch(self, array: Any) -> Any:
        return array.get()


@contextmanager
def _using(streams: list[tuple[int, Any]], allocator: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for gpu, stream in streams:
            # The GPU is never restored, since going back would start a context on GPU 0.
            cupy.cuda.Device(gpu).use()
            stack.enter_context(stream)
        stack.enter_context(cupy.cuda.using_allocator(allocator))
        yield


@cache
def _side_stream(gpu: int) -> Any:
    """There is only ever one, since CuPy's pool keeps freed memory per stream."""
    with cupy.cuda.Device(gpu):
        return cupy.cuda.Stream(non_blocking=True)


class _CrossStreamAllocation:
    """Memory from the side stream that another stream uses. CuPy has no `record_stream`."""

    def __init__(self, memory: Any, upload_stream: "_UploadStream") -> None:
        self.memory, self.gpu = memory, upload_stream.gpu
        self.upload_stream = weakref.ref(upload_stream)
        self.consumer: Any = None

    def __del__(self) -> None:
        if self.consumer is not None:
            with self.memory.device:
                pending = _PendingFree(self.memory, _side_stream(self.gpu), self.consumer.record())
            # If it were freed now, the next copy would wait for this batch's compute.
            if upload_stream := self.upload_stream():
                upload_stream.pending_frees.append(pending)


@dataclass
class _PendingFree:
    memory: Any
    side: Any
    last_use: Any

    def __del__(self) -> None:
        with self.memory.device:
            self.side.wait_event(self.last_use)


class _UploadStream(UploadStream):
    def __init__(self, framework: Framework, gpu: int) -> None:
        super().__init__(framework, gpu)
        self.stream = _side_stream(gpu).ptr
        self.pending_frees: deque[_PendingFree] = deque()

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        allocate, side = cupy.cuda.get_allocator(), _side_stream(gpu)
        while self.pending_frees and self.pending_frees[0].last_use.done:
            self.pending_frees.popleft()

        def allocate_tracked(size: int) -> Any:
            memory = allocate(size)
            unowned = _Memory(memory.ptr, size, None, gpu)
            unowned.allocation = _CrossStreamAllocation(memory, self)
            return cupy.cuda.MemoryPointer(unowned, 0)

        with cupy.cuda.Device(gpu), side, cupy.cuda.using_allocator(allocate_tracked):
            return super().empty(gpu, specs)

    def record_stream(self, arrays: list[Any]) -> None:
        stream = cupy.cuda.get_current_stream(self.gpu)
        for array in arrays:
            if isinstance(array.data.mem, _Memory):
                array.data.mem.allocation.consumer = stream


class _Memory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    allocation: _CrossStreamAllocation
