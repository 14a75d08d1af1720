"""Flattens nested lists, tuples, dicts and dataclasses, and rebuilds them."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeVar

MAX_DEPTH = 100

Build = Callable[[Iterator[Any]], Any]


_Result = TypeVar("_Result")


def cached_by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return lru_cache(maxsize=1024)(function)


def is_tensor_container(kind: type) -> bool:
    """Whether it has its own `to`, `cuda` and `cpu`, like PackedSequence and TensorDict."""
    return all(hasattr(kind, name) for name in ("to", "cuda", "cpu"))


@cached_by_class
def is_container(kind: type) -> bool:
    is_builtin = issubclass(kind, (list, tuple, Mapping, SimpleNamespace))
    return (is_builtin or dataclasses.is_dataclass(kind)) and not is_tensor_container(kind)


def flatten(tree: object, leaves: list[Any], depth: int = 0) -> Build:
    """Adds the tree's leaves to `leaves`. Returns a function that rebuilds it from new ones."""
    if not is_container(type(tree)):
        leaves.append(tree)
        return next
    if depth == MAX_DEPTH:
        raise ValueError(f"the data is nested over {MAX_DEPTH} deep, or holds itself")
    children, join = _split(tree)
    if any(map(is_container, set(map(type, children)))):
        builds = [flatten(child, leaves, depth + 1) for child in children]
        return lambda new: join([build(new) for build in builds])
    leaves += children
    count = len(children)
    return lambda new: join(list(islice(new, count)))


def align(other: Any, tree: Any) -> list[Any]:
    """The leaves of `other`, in the order of the matching leaves of `tree`."""
    if not is_container(type(tree)):
        return [other]
    if isinstance(tree, Mapping) and isinstance(other, Mapping) and set(tree) == set(other):
        other = [other[key] for key in tree]
    elif isinstance(tree, Mapping) or isinstance(other, Mapping) or not is_container(type(other)):
        raise ValueError("out= must have the same nesting and keys as the data")
    ours, theirs = _split(tree)[0], _split(other)[0]
    if len(ours) != len(theirs):
        raise ValueError(f"out= has {len(theirs)} items where the data has {len(ours)}")
    return [leaf for pair in zip(theirs, ours, strict=True) for leaf in align(*pair)]


def _split(container: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A container's children, and a function that rebuilds it with new ones."""
    kind = type(container)
    if kind is list or kind is tuple:
        return list(container), kind
    if isinstance(container, list | tuple):
        keys, children = [], list(container)
    elif isinstance(container, Mapping):
        keys, children = list(container.keys()), list(container.values())
    else:
        is_namespace = isinstance(container, SimpleNamespace)
        names = (
            vars(container)
            if is_namespace
            else (field.name for field in dataclasses.fields(container))
        )
        keys = [name for name in names if hasattr(container, name)]
        children = [getattr(container, key) for key in keys]

    def join(new: list[Any]) -> Any:
        is_unchanged = kind is not dict and all(map(operator.is_, new, children))
        return container if is_unchanged else _rebuild(container, keys, new)

    return children, join


def _rebuild(container: Any, keys: list[Any], children: list[Any]) -> Any:
    """A container with new children. It keeps its class if that can be copied safely."""
    kind = type(container)
    if isinstance(container, tuple):
        # Named tuples that are defined in C have `n_fields`.
        rebuilt = kind(children) if hasattr(kind, "n_fields") else tuple.__new__(kind, children)
        getattr(rebuilt, "__dict__", {}).update(getattr(container, "__dict__", {}))
        return rebuilt
    if kind is dict or (
        isinstance(container, Mapping) and not isinstance(container, dict | UserDict)
    ):
        return dict(zip(keys, children, strict=True))
    rebuilt = copy.copy(container)
    if isinstance(rebuilt, list):
        rebuilt[:] = children
        return rebuilt
    if getattr(container, "__dict__", None) is container:
        rebuilt.__dict__ = rebuilt
    put = kind.__setitem__ if isinstance(container, Mapping) else object.__setattr__
    for key, child in zip(keys, children, strict=True):
        put(rebuilt, key, child)
    return rebuilt
