"""Turns a state into its arrays and a structure of JSON. docs/formats.md describes the result."""

import argparse
import base64
import dataclasses
import datetime
import enum
import json
import math
import pathlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy

from .. import _frameworks
from .._imports import imported_module
from .._tree import MAX_DEPTH, cached_by_class

FORMAT = 1
# The key in a file's metadata, which the native module knows too.
KEY = "busway"
NAMESPACES = (SimpleNamespace, argparse.Namespace)
FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}

_AS_THEY_ARE = {type(None), bool, int, str}
# These give a subclass's own value, where `str(value)` would give whatever it prints.
SCALAR_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}


class _Unsupported(TypeError):
    """Gathers the keys that lead to the value, as it unwinds."""

    def __init__(self, reason: str) -> None:
        self.reason, self.place = reason, ""

    def __str__(self) -> str:
        return f"state{self.place} {self.reason}"


@cached_by_class
def _is_array(kind: type) -> bool:
    """NumPy's are left out, since they may hold text or objects."""
    others = (None, _frameworks.NUMPY, _frameworks.TENSOR_CONTAINERS)
    return _frameworks.owner(kind) not in others


@cached_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """The descriptor of each attribute that `__slots__` declares."""
    bases = (vars(base) for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return {
        name: it for base in bases for name, it in base.items() if type(it) is MemberDescriptorType
    }


def _are_scalars_or_arrays(attributes: dict[str, Any]) -> bool:
    kinds = set(map(type, attributes.values()))
    return all(map(_is_array, kinds - {*_AS_THEY_ARE, float, numpy.ndarray}))


def _has_custom_pickling(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__ not in ("builtins", "collections"))
    methods = {"__reduce__", "__reduce_ex__", "__getstate__"}
    return any(vars(base).keys() & methods for base in bases)


def _slots_to_save(value: Any) -> dict[str, Any] | None:
    """The slots that are set and are no dataclass's fields, or `None` if they cannot be kept."""
    kind, found = type(value), {}
    for name, slot in slots_of(kind).items():
        if name not in getattr(kind, "__dataclass_fields__", ()):
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
    # Custom pickling may leave out a slot that is valid only in this process, such as a hash.
    if found and (_has_custom_pickling(kind) or not _are_scalars_or_arrays(found)):
        return None
    return found


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


class Encoder:
    """Copies all but the arrays, so the program may change the state once this has been made."""

    def __init__(self, state: Any) -> None:
        self.arrays: list[Any] = []
        self._losses = 0
        try:
            self._root = self._encode(state, 0)
        except _Unsupported as error:
            raise TypeError(str(error)) from None

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if _is_array(kind):
            return self._array(value)
        if depth == MAX_DEPTH:
            raise ValueError(f"the state is nested over {MAX_DEPTH} deep, or holds itself")
        if kind is dict:
            return self._dict(value, depth + 1)
        if kind is list:
            return self._items(value, range(len(value)), depth + 1)
        if kind is tuple:
            return {"tuple": self._items(value, range(len(value)), depth + 1)}
        if kind in (set, frozenset):
            return {kind.__name__: self._keys(value, range(len(value)), depth + 1)}
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        return self._rarer(value, depth + 1)

    def _array(self, array: Any) -> Any:
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}

    def _dict(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        keys = list(mapping)
        values = self._items([*mapping.values()], keys, depth)
        return {"dict": [self._keys(keys, keys, depth), values]}

    def _keys(self, keys: Collection[Any], places: Any, depth: int) -> Any:
        """A key that came back unhashable would keep the whole checkpoint from loading."""
        losses, encoded = self._losses, self._items(keys, places, depth)
        if self._losses > losses:
            # `decoding` imports this module, so it cannot be imported at the top.
            from .decoding import decode

            try:
                set(decode(encoded, self.arrays))
            except (AttributeError, TypeError):
                raise _Unsupported(
                    "has a key or a member that would come back unhashable. Make it a tuple"
                ) from None
        return encoded

    def _items(self, items: Collection[Any], keys: Any, depth: int) -> Any:
        kinds = set(map(type, items))
        if kinds <= _AS_THEY_ARE:
            return list(items)
        if all(map(_is_array, kinds)):
            # A model's thousands of tensors then take no step in Python each.
            self.arrays += items
            return {"arrays": [len(self.arrays) - len(items), len(items)]}
        encoded: list[Any] = []
        try:
            for item in items:
                encoded.append(self._encode(item, depth))
        except _Unsupported as error:
            error.place = f"[{keys[len(encoded)]!r}]{error.place}"
            raise
        return encoded

    def _rarer(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return {"enum": [kind.__module__, kind.__qualname__, self._encode(value.value, depth)]}
        if kind in (bytes, bytearray):
            return {kind.__name__: _base64(value)}
        if isinstance(value, numpy.generic) or _frameworks.owner(kind) is _frameworks.NUMPY:
            return self._numpy(value)
        if (text := self._as_text(value)) is not None:
            return text
        if kind is deque:
            return {"deque": [self._encode(list(value), depth), value.maxlen]}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if (kind.__module__, kind.__name__) == ("torch", "Size"):
            return {"torch.Size": list(value)}
        if kind.__module__.startswith("jax.") and kind.__name__ == "PRNGKeyArray":
            random = imported_module("jax").random
            return {"jax.key": [str(random.key_impl(value)), self._array(random.key_data(value))]}
        for base, plain in SCALAR_BASES.items():
            if isinstance(value, base):
                return self._scalar_subclass(value, self._encode(plain(value), depth), depth)
        if isinstance(value, (dict, list, tuple, *NAMESPACES)) or dataclasses.is_dataclass(kind):
            return self._object(value, depth)
        if _is_config(kind):
            self._on_loss(value, "class")
            return self._encode(_plain_config(value), depth)
        if isinstance(value, Mapping):
            self._on_loss(value, "class")
            return self._dict(value, depth)
        fix = "Give its state_dict()" if hasattr(value, "state_dict") else "Leave it out"
        raise _Unsupported(f"is a {kind.__name__}, which cannot be saved without pickle. {fix}")

    def _on_loss(self, value: Any, part: str) -> None:
        """Counts a value that will load without `part`. `ExactEncoder` refuses it instead."""
        self._losses += 1

    def _as_text(self, value: Any) -> dict[str, str] | None:
        kind = type(value)
        if kind in (datetime.datetime, datetime.date):
            if not isinstance(getattr(value, "tzinfo", None), datetime.timezone | None):
                self._on_loss(value, "time zone")
            return {kind.__name__: value.isoformat()}
        if kind is complex:
            return {"complex": str(value)}
        if isinstance(value, pathlib.PurePath):
            loaded = pathlib.Path(str(value))
            if str(loaded) != str(value):
                raise _Unsupported(
                    f"is a {kind.__name__}, which no Path can hold. Give str() of it"
                )
            if kind is not type(loaded):
                self._on_loss(value, "class")
            return {"path": str(value)}
        if isinstance(value, numpy.dtype) and not value.names:
            return {"numpy.dtype": str(value)}
        if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
            return {f"torch.{kind.__name__}": str(value).removeprefix("torch.")}
        return None

    def _scalar_subclass(self, value: Any, plain: Any, depth: int) -> Any:
        """Keeps the class of a string or a number, unless its attributes cannot be kept too."""
        attributes = getattr(value, "__dict__", {})
        if _slots_to_save(value) is None or not _are_scalars_or_arrays(attributes):
            self._on_loss(value, "class")
            return plain
        return {"object": self._object(value, depth)["object"] | {"items": plain}}

    def _numpy(self, value: Any) -> Any:
        is_scalar = isinstance(value, numpy.generic)
        if not is_scalar and not isinstance(value, numpy.ndarray):
            value = _frameworks.NUMPY.from_buffer(value)
        dtype = value.dtype
        if dtype.kind in "OT" or dtype.names:
            raise _Unsupported(f"has the dtype {dtype}, which cannot be saved. Give it numbers")
        if not is_scalar and dtype.kind not in "MmSU":
            return self._array(value)
        name = dtype.name if dtype.kind in "Vf" and dtype.isnative else dtype.str
        return {"numpy": [name, None if is_scalar else value.shape, _base64(value.tobytes())]}

    def _object(self, value: Any, depth: int) -> Any:
        """A dataclass, a namespace, or a subclass of a container."""
        kind = type(value)
        found: dict[str, Any] = {"class": [kind.__module__, kind.__qualname__]}
        if isinstance(value, dict):
            found["items"] = self._dict(value, depth)
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            found["items"] = {"tuple": self._items(value, kind._fields, depth)}
            found["fields"] = list(kind._fields)
        elif isinstance(value, list | tuple):
            items = self._items(value, range(len(value)), depth)
            found["items"] = items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, defaultdict):
            found["factory"] = next(
                (name for name, it in FACTORIES.items() if it is value.default_factory), None
            )
            if found["factory"] is None and value.default_factory is not None:
                self._on_loss(value, "factory")
        attributes = getattr(value, "__dict__", {})
        if attributes is value:
            return {"object": found | {"attributes": "items"}}
        if dataclasses.is_dataclass(kind):
            names = (field.name for field in dataclasses.fields(kind))
            attributes = {n: getattr(value, n) for n in names if hasattr(value, n)} | attributes
        if (slots := _slots_to_save(value)) is None:
            self._on_loss(value, "slots")
            # The class's methods may need the slots, so a container is saved as a plain one.
            # A hashable container may be a key, and so keeps its class.
            if "items" in found and kind.__hash__ is None:
                return found["items"]
        return {"object": found | {"attributes": self._dict((slots or {}) | attributes, depth)}}

    def name_of(self, position: int) -> str:
        return dict(_paths(self._root, "")).get(position, "")[1:] or "tensor"

    def finish(self, numbers: list[int], origins: list[tuple[str, str]]) -> tuple[list[str], str]:
        """The name of each stored tensor, and the structure's text.

        Args:
            numbers: For each array, the tensor that stores it.
            origins: For each array, its framework, and "gpu" or "host".
        """
        paths = dict(_paths(self._root, ""))
        names: list[str] = []
        # How often each name has been wanted. The format keeps this one for itself.
        uses = {"__metadata__": 1}
        for position, number in enumerate(numbers):
            if number == len(names):
                wanted = paths.get(position, ".key")[1:] or "tensor"
                name = wanted = wanted.encode(errors="replace").decode()
                while name in uses:
                    uses[wanted] += 1
                    name = f"{wanted}#{uses[wanted]}"
                uses[name] = 1
                names.append(name)
        arrays = [(names[number], *origin) for number, origin in zip(numbers, origins, strict=True)]
        structure = {"format": FORMAT, "arrays": arrays, "state": self._root}
        return names, json.dumps(structure, separators=(",", ":"))


class ExactEncoder(Encoder):
    """Also refuses the values that would come back as plainer ones."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        # A module that is given a tensor in place of a `Parameter` does not register it.
        parameter = getattr(imported_module("torch.nn"), "Parameter", ())
        kinds = list(map(type, self.arrays))
        if kind := next((it for it in dict.fromkeys(kinds) if issubclass(it, parameter)), None):
            name = self.name_of(kinds.index(kind))
            raise TypeError(f"{name!r} is a Parameter, which keeps its class only in a pickle")

    def _on_loss(self, value: Any, part: str) -> None:
        raise _Unsupported(f"is a {type(value).__name__}, which keeps its {part} only in a pickle")


def _is_config(kind: type) -> bool:
    return issubclass(kind, getattr(imported_module("omegaconf"), "Container", ()))


def _plain_config(config: Any) -> Any:
    plain = imported_module("omegaconf").OmegaConf.to_container(config)
    # An interpolation may resolve to a secret, and as text it may name a key that is not saved.
    if "${" in repr(plain):
        raise _Unsupported(
            "has interpolations, which could be saved as text or as their values. "
            "Give OmegaConf.to_container() of it, with resolve=True for the values"
        )
    return plain


def _paths(node: Any, path: str, keys: Any = None) -> Iterator[tuple[int, str]]:
    """Each array's position, with the keys that lead to it. A dot comes before each key."""

    def child(index: int) -> str:
        key = keys[index] if type(keys) is list else index
        match key:
            case {"object": {"items": plain}} | {"enum": [_, _, plain]}:
                key = plain
        return f"{path}.{key if type(key) in _AS_THEY_ARE else index}"

    if type(node) is list:
        for index, item in enumerate(node):
            if type(item) in (list, dict):
                yield from _paths(item, child(index))
        return
    match node:
        case {"array": position}:
            yield position, path
        case {"arrays": [first, count]}:
            yield from ((first + index, child(index)) for index in range(count))
        case {"dict": [names, values]}:
            yield from _paths(values, path, names)
        case {"object": found}:
            yield from _paths(found.get("items"), path, found.get("fields"))
            yield from _paths(found["attributes"], path)
        case {"tuple": items} | {"deque": [items, _]} | {"jax.key": [_, items]}:
            yield from _paths(items, path, keys)
