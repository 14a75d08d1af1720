"""An adapter for each framework, imported only when the program uses that framework."""

import array
import importlib
import mmap
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

import numpy

from .. import _native
from .._imports import imported_module, is_torch_module
from .._tree import cached_by_class, is_tensor_container
from .base import Framework, InFlightUpload, UploadStream
from .for_dlpack import Dlpack
from .for_numpy import Numpy
from .for_packed import PackedArrays
from .for_tensor_containers import TensorContainers

__all__ = [
    "DLPACK",
    "TENSOR_CONTAINERS",
    "NUMPY",
    "PACKED",
    "Framework",
    "FrameworkName",
    "UploadStream",
    "InFlightUpload",
]

FrameworkName = Literal["torch", "jax", "cupy", "busway"]

NUMPY, DLPACK, TENSOR_CONTAINERS = Numpy(), Dlpack(), TensorContainers()
_MODULES = ("torch", "jax", "cupy")


@cache
def named(name: str) -> Framework:
    if name == DLPACK.name:
        return DLPACK
    if name not in _MODULES:
        raise ValueError(f"framework={name!r} is unknown. Give 'torch', 'jax', 'cupy' or 'busway'")
    adapter: Framework = importlib.import_module(f"{__name__}.for_{name}").Adapter()
    return adapter


PACKED = PackedArrays(named)


def imported() -> list[Framework]:
    return [named(name) for name in _MODULES if imported_module(name)]


def default() -> Framework:
    installed = (named(name) for name in _MODULES if find_spec(name))
    return next(iter(imported()), None) or next(installed, DLPACK)


@cached_by_class
def owner(kind: type) -> Framework | None:
    """The framework of arrays of this class."""
    if issubclass(kind, numpy.ndarray | bytearray | memoryview | array.array | mmap.mmap):
        return NUMPY
    if kind is _native.Packed:
        return PACKED
    if not hasattr(kind, "__dlpack_device__"):
        # An `nn.Module` has those methods too, but it would be moved in place.
        return (
            TENSOR_CONTAINERS if is_tensor_container(kind) and not is_torch_module(kind) else None
        )
    if kind.__module__.startswith("jax."):
        # The classes in `jax` itself are tracers and keys. Real arrays come from jaxlib.
        return None
    if kind.__module__.startswith("jaxlib"):
        return named("jax")
    for name, arrays in (("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(kind, getattr(imported_module(name), arrays, ())):
            return named(name)
    return DLPACK


def target_for(sources: list[Framework | None], leaves: list[Any]) -> Framework:
    """The framework of the result. NumPy arrays take the framework of the other arrays."""
    owners = {named("torch") if source is TENSOR_CONTAINERS else source for source in sources}
    if PACKED in owners:
        owners |= {PACKED.framework_of(leaf) for leaf in leaves if type(leaf) is _native.Packed}
    found = [source for source in owners if source and source.can_compute]
    if len(found) > 1:
        names = " and ".join(sorted(source.name for source in found))
        raise ValueError(f"the data has arrays of {names}. Say which to make, with framework=")
    return found[0] if found else DLPACK


def dtype_names(leaves: list[Any]) -> list[str]:
    return [found.dtype_name(leaf) for leaf in leaves if (found := owner(type(leaf)))]
