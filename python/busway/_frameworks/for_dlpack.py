"""The adapter for `DeviceArray`, and for any other library that supports DLPack."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .. import _native
from .base import Framework
from .for_numpy import Numpy

# DLPack's numbers for device memory and for managed memory.
_ON_GPU = (2, 13)

_inherited = threading.local()


@contextmanager
def _using(gpu: int) -> Iterator[None]:
    _inherited.gpu = gpu
    yield


class Dlpack(Framework):
    name = "busway"
    on_host = Numpy()

    def current_gpu(self) -> int:
        return getattr(_inherited, "gpu", None) or _native.current_gpu()

    def thread_state(self) -> AbstractContextManager[object]:
        try:
            return _using(self.current_gpu())
        except _native.CudaError:
            # It is raised again if a batch needs the GPU.
            return nullcontext()

    def gpu_of(self, array: Any) -> int | None:
        kind, number = array.__dlpack_device__()
        return int(number) if kind in _ON_GPU else None

    def host_address(self, array: Any) -> object:
        return self.export_from_host([array])[0]

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return [array.__dlpack__() if self.gpu_of(array) is None else None for array in arrays]

    def export_from_gpu(self, arrays: list[Any], gpu: int) -> list[Any]:
        if any(isinstance(array, _native.DeviceArray) for array in arrays):
            # A framework that borrowed it may be writing to it, on any stream.
            _native.synchronize(gpu)
        return [array.__dlpack__(stream=_native.own_stream(gpu)) for array in arrays]
