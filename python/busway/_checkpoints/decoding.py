"""Builds a state again from the structure that `save` wrote, without running any code it names."""

import base64
import dataclasses
import datetime
import enum
import importlib
import pathlib
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy

from .. import _native
from .._frameworks.for_numpy import dtype_named
from .._imports import imported_module
from .encoding import FACTORIES, NAMESPACES, SCALAR_BASES, slots_of


def torch_value(name: str, argument: Any) -> Any:
    """A `dtype`, `device` or `Size`. Without PyTorch it stays a string or a tuple."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return argument
    if name != "dtype":
        return getattr(torch, name)(argument)
    if not isinstance(found := vars(torch).get(argument), torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {argument!r}")
    return found


def numpy_value(dtype: Any, shape: Any, data: bytes, order: Any = "C") -> Any:
    """An array, or with no shape a scalar. NumPy refuses a dtype that holds objects."""
    if dtype.itemsize == 0:
        return dtype.type()
    flat = numpy.frombuffer(data, dtype)
    return flat[0] if shape is None else flat.reshape(shape, order=order).copy("K")


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "path": pathlib.Path,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "numpy.dtype": dtype_named,
    "torch.dtype": lambda text: torch_value("dtype", text),
    "torch.device": lambda text: torch_value("device", text),
}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def decode(node: Any, arrays: list[Any]) -> Any:
    if type(node) is list:
        return [decode(item, arrays) if type(item) in (list, dict) else item for item in node]
    if type(node) is not dict:
        return node
    ((tag, content),) = node.items()
    match tag, content:
        case "array", position:
            return arrays[position]
        case "arrays", [first, count]:
            return arrays[first : first + count]
        case "dict", [keys, values]:
            return dict(zip(decode(keys, arrays), decode(values, arrays), strict=True))
        case "object", found:
            return _object(found, arrays)
        case "deque", [items, limit]:
            return deque(decode(items, arrays), limit)
        case "range", [start, stop, step]:
            return range(start, stop, step)
        case "torch.Size", sizes:
            return torch_value("Size", tuple(sizes))
        case "numpy", [dtype, shape, data]:
            return numpy_value(dtype_named(dtype), shape, base64.b64decode(data))
        case "enum", [module, name, value]:
            kind, value = _imported_class(module, name), decode(value, arrays)
            return kind(value) if kind and issubclass(kind, enum.Enum) else value
        case "jax.key", [implementation, data]:
            return _jax_key(implementation, decode(data, arrays))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, arrays))
    return _FROM_TEXT[tag](content)


def _jax_key(implementation: str, data: Any) -> Any:
    jax = imported_module("jax")
    if isinstance(data, _native.StoredTensor) or not isinstance(data, getattr(jax, "Array", ())):
        return data
    return jax.random.wrap_key_data(data, impl=implementation)


def _imported_class(module: str, name: str) -> type | None:
    """It imports nothing, not even through a module's `__getattr__`."""
    found = imported_module(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    # A finaliser would run on attributes that the file chose.
    return found if isinstance(found, type) and not hasattr(found, "__del__") else None


def _object(found: dict[str, Any], arrays: list[Any]) -> Any:
    """Fills an instance without calling its class. Failing that class, it gives a plain one."""
    kind: Any = _imported_class(*found["class"])
    items, attributes = decode(found.get("items"), arrays), decode(found["attributes"], arrays)
    made: Any
    if items is None:
        if not kind or not (dataclasses.is_dataclass(kind) or issubclass(kind, NAMESPACES)):
            kind = SimpleNamespace
        made = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    elif (made := _as_class(kind, items, found)) is items:
        return items
    if attributes == "items":
        object.__setattr__(made, "__dict__", made)
        return made
    fields, slots = getattr(type(made), "__dataclass_fields__", ()), slots_of(type(made))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        elif name in fields:
            object.__setattr__(made, name, value)
        elif hasattr(made, "__dict__"):
            vars(made)[name] = value
    return made


def _as_class(kind: Any, items: Any, found: dict[str, Any]) -> Any:
    base: Any = type(items)
    fields = found.get("fields")
    if not kind or (fields is not None and list(getattr(kind, "_fields", ())) != fields):
        name = found["class"][1].rpartition(".")[2]
        kind = base if fields is None else namedtuple(name, fields, rename=True)
    if base not in (dict, list, tuple, *SCALAR_BASES) or not issubclass(kind, base) or kind is base:
        return items
    if base in SCALAR_BASES:
        try:
            return base.__new__(kind, items)
        except TypeError:
            # A class that is defined in C may accept only its own constructor.
            return items
    if base is tuple:
        # Named tuples that are defined in C have `n_fields`.
        return items if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    made = base.__new__(kind)
    if base is list:
        list.extend(made, items)
        return made
    put = OrderedDict.__setitem__ if isinstance(made, OrderedDict) else dict.__setitem__
    for key, value in items.items():
        put(made, key, value)
    if isinstance(made, defaultdict):
        made.default_factory = FACTORIES.get(found.get("factory", ""))
    return made
