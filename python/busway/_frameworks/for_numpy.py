"""The adapter for NumPy and the buffer protocol, on the host only."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy

from .base import Framework, Made, Spec


@cache
def dtype_named(name: str) -> Any:
    try:
        return numpy.dtype(name)
    except TypeError:
        pass
    try:
        import ml_dtypes

        return numpy.dtype(getattr(ml_dtypes, name))
    except ImportError:
        raise TypeError(f"NumPy has no {name} of its own. Run `pip install ml_dtypes`") from None
    except AttributeError:
        raise TypeError(f"NumPy has no {name}. Use framework='torch'") from None


def empty_in(module: Any, spec: Spec) -> Any:
    """Allocates an array with these strides. `module` is NumPy or CuPy."""
    shape, strides, dtype = spec
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    if order == sorted(order):
        return module.empty(shape, dtype)
    permuted = module.empty([shape[axis] for axis in order], dtype)
    return permuted.transpose([order.index(axis) for axis in range(len(shape))])


@lru_cache(maxsize=256)
def _name(dtype: Any) -> str | None:
    """`None` for text, times and objects, which stay on the host."""
    return None if dtype.kind in "MmOSTU" else str(dtype.name)


class Numpy(Framework):
    name = "numpy"

    def dtype(self, name: str) -> Any:
        return dtype_named(name)

    def empty(self, gpu: int, specs: Sequence[Spec]) -> Made:
        arrays = [empty_in(numpy, spec) for spec in specs]
        return arrays, [array.__array_interface__["data"][0] for array in arrays]

    def from_buffer(self, data: Any) -> Any:
        if isinstance(data, numpy.generic):
            return numpy.asarray(data)
        try:
            return numpy.asarray(memoryview(data))
        except TypeError:
            message = f"a {type(data).__name__} is no array. Make one with numpy.asarray"
            raise TypeError(message) from None

    def dtype_name(self, array: Any) -> str:
        return _name(self._plain(array).dtype) or ""

    def _plain(self, array: Any) -> Any:
        if type(array) is numpy.ndarray:
            return array
        if isinstance(array, numpy.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask. Give array.filled() instead")
        return array if isinstance(array, numpy.ndarray) else self.from_buffer(array)

    def host_address(self, array: Any) -> object:
        # Any array will do here, even a masked one or one of a type that the GPU lacks.
        return array if isinstance(array, numpy.ndarray) else self.from_buffer(array), "uint8"

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return [self._export(self._plain(array)) for array in arrays]

    def _export(self, array: Any) -> object:
        dtype = array.dtype
        name = _name(dtype)
        return name and (array if dtype.isnative else array.astype(dtype.newbyteorder()), name)

    def keep_unpacked(self, array: Any) -> Any:
        return array

    def snapshot(self, array: Any) -> Any:
        return array.copy()

    def move(self, array: Any, gpu: int) -> Any:
        return array

    def export_to_fill(self, array: Any) -> object:
        array = self._plain(array)
        return self._export(array) if array.flags.writeable and array.dtype.isnative else None
