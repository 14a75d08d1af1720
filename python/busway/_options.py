"""Parses the `device=` and `dtype=` arguments, in each framework's forms."""

import re
from functools import lru_cache
from typing import Any

import numpy

from . import _native
from ._frameworks import Framework

UNCHANGED = _native.Narrowing([])

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def gpu_number(device: Any) -> int | None:
    """A result of `None` means the framework's current GPU."""
    if device is None:
        return None
    # CuPy's and PyTorch's devices are parsed from their text.
    number = device if type(device) is int else getattr(device, "local_hardware_id", None)
    if number is None or number < 0 or getattr(device, "platform", "gpu") != "gpu":
        return _parse_device(str(device))
    _native.check_gpu(number)
    return int(number)


@lru_cache(maxsize=64)
def _parse_device(text: str) -> int | None:
    found = re.fullmatch(
        r"cuda|gpu|(?:cuda:|gpu:|<cuda device )?([0-9]{1,9})>?", text.strip().lower()
    )
    if not found:
        raise ValueError(f"device={text!r} is no CUDA GPU. Give its number, or 'cuda:0'")
    return gpu_number(int(found[1])) if found[1] else None


def narrowing(dtype: Any) -> _native.Narrowing:
    if dtype is None:
        return UNCHANGED
    return _native.Narrowing(
        list(map(_name, dtype if isinstance(dtype, list | tuple) else [dtype]))
    )


def _name(dtype: Any) -> str:
    if not isinstance(dtype, str) and type(dtype).__module__ != "torch":
        return str(numpy.dtype(dtype).name)
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def narrowed(array: Any, framework: Framework, wanted: _native.Narrowing) -> Any:
    """Has the framework narrow its own array, after checking that any integers fit."""
    name = framework.dtype_name(array)
    new = wanted.of(name)
    if new != name and "int" in new and not framework.is_symbolic() and 0 not in array.shape:
        limits = numpy.iinfo(new)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise OverflowError(f"a value does not fit {new}. Keep a wider type")
    return array if new == name else framework.astype(array, new)
