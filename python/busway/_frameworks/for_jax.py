"""The adapter for JAX, which exposes no stream: busway waits for arrays, and uses its own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any

import jax
import numpy

from .. import _native
from .base import Framework, Made, Spec, UploadStream
from .for_numpy import Numpy, dtype_named

# The cost of a call and of a compilation, as the bytes that JAX could upload in that time.
_CALL_COST, _COMPILE_COST = 256 << 10, 256 << 20


@cache
def _device(gpu: int) -> Any:
    for device in jax.local_devices(backend="cuda"):
        if device.local_hardware_id == gpu:
            return device
    raise ValueError(f"JAX does not use GPU {gpu}. See jax.local_devices()")


@cache
def _zeros_on(gpu: int) -> Any:
    """JAX reserves most of the GPU, so the memory must be its own. Each call gives a new buffer."""

    def zeros(shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.numpy.zeros(shape, dtype)

    place = jax.sharding.SingleDeviceSharding(_device(gpu))
    return jax.jit(zeros, static_argnums=(0, 1), out_shardings=place)


@lru_cache(4096)
def _cost_so_far(shape: tuple[int, ...], dtype: Any) -> list[int]:
    return [0]


def _allocate(gpu: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """Uploads an empty array, until that has cost as much as compiling `zeros` for this shape."""
    spent = _cost_so_far(shape, dtype)
    spent[0] += _CALL_COST + math.prod(shape) * dtype.itemsize
    if spent[0] < _COMPILE_COST:
        return jax.device_put(numpy.empty(shape, dtype), _device(gpu))
    return _zeros_on(gpu)(shape, dtype)


def _start_allocating(gpu: int, specs: Sequence[Spec]) -> list[Any]:
    return [_allocate(gpu, shape, dtype) for shape, _, dtype in specs]


def _wait_for(arrays: list[Any]) -> Made:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError("busway cannot copy inside a function that JAX traces. Call it outside")
    return arrays, [array.block_until_ready().unsafe_buffer_pointer() for array in arrays]


@contextmanager
def _using(options: dict[str, Any]) -> Iterator[None]:
    """An option that differs on this thread was set by `with`, as `jax.default_device` is."""
    with ExitStack() as stack:
        for name, own in jax.config.values.items():
            option, wanted = jax.config._value_holders[name], options.get(name, own)
            if wanted is not own and callable(option):
                stack.enter_context(option(wanted))
        yield


class Adapter(Framework):
    name = "jax"
    on_host = Numpy()
    keeps_order = False
    can_compute = True

    def dtype(self, name: str) -> Any:
        dtype = dtype_named(name)
        if (held := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            raise TypeError(f"JAX holds no {name}. Give dtype='{held}', or turn jax_enable_x64 on")
        return dtype

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        return _wait_for(_start_allocating(gpu, specs))

    def current_gpu(self) -> int:
        chosen = jax.config.jax_default_device
        is_gpu = getattr(chosen, "platform", None) == "gpu"
        return int((chosen if is_gpu else jax.local_devices(backend="cuda")[0]).local_hardware_id)

    def thread_state(self) -> AbstractContextManager[object]:
        return _using(jax.config.values)

    def upload_stream(self, gpu: int) -> UploadStream:
        return _UploadStream(self, gpu)

    def gpu_of(self, array: Any) -> int | None:
        device = next(iter(array.devices()))
        return int(device.local_hardware_id) if device.platform == "gpu" else None

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return [
            (numpy.asarray(array), array.dtype.name) if self.gpu_of(array) is None else None
            for array in arrays
        ]

    def export_from_gpu(self, arrays: list[Any], gpu: int) -> list[Any]:
        def capsule(array: Any) -> object:
            try:
                return array.block_until_ready().__dlpack__(stream=_native.own_stream(gpu))
            except (BufferError, RuntimeError):
                # It is sharded, or of a type that DLPack lacks.
                return None

        return list(map(capsule, arrays))

    def astype(self, array: Any, name: str) -> Any:
        return array.astype(dtype_named(name))

    def move(self, array: Any, gpu: int) -> Any:
        return jax.device_put(array, _device(gpu))

    def fetch(self, array: Any) -> Any:
        return numpy.array(array)


class _UploadStream(UploadStream):
    """Allocates a batch ahead, since JAX queues allocations behind its kernels."""

    _spare: tuple[Sequence[Spec], list[Any]] | None = None

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        arrays = (
            self._spare[1]
            if self._spare and self._spare[0] == specs
            else _start_allocating(gpu, specs)
        )
        self._spare = specs, _start_allocating(gpu, specs)
        return _wait_for(arrays)
