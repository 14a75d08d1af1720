"""Shares one budget among several modules, and moves it to the one that is in use."""

import weakref
from collections.abc import Collection
from typing import Any

import torch

from .inventory import entries
from .place import Budget, place

# By then, streaming a module has cost about as much as placing the weights again would.
CALLS_TO_TAKE_OVER = 32


class _Group:
    def __init__(self, roots: dict[str, Any], budget: Budget) -> None:
        self._roots, self._budget = weakref.WeakValueDictionary(roots), budget
        self._last, self._calls = "", 0

    def count_call(self, name: str) -> None:
        self._last, self._calls = name, self._calls + 1 if name == self._last else 1
        if self._calls != CALLS_TO_TAKE_OVER:
            return
        # A module that has gone back to the host, or to another budget, has left the group.
        roots = {key: one for key, one in self._roots.items() if self._has(one)}
        if name in roots and _has_spilled(roots[name]) and len(roots) > 1:
            place(roots, self._budget.size, self._budget.gpu, [name])

    def _has(self, root: Any) -> bool:
        is_on_gpu = all(one.device == self._budget.device for one in root.parameters())
        return is_on_gpu and _GROUPS[root][0] is self


_GROUPS: "weakref.WeakKeyDictionary[Any, tuple[_Group, str]]" = weakref.WeakKeyDictionary()


def share_budget(
    roots: dict[str, Any], budget: int, gpu: int | None, busy: Collection[str]
) -> None:
    """The `busy` modules are expected to run the most."""
    group = _Group(roots, place(roots, budget, gpu, busy))
    for name, root in roots.items():
        _GROUPS[root] = group, name
        if len(roots) > 1 and _on_call not in root._forward_pre_hooks.values():
            root.register_forward_pre_hook(_on_call)


def _on_call(root: Any, _: object) -> None:
    # A copy of the module has this hook, and no group.
    if not torch.compiler.is_compiling() and (found := _GROUPS.get(root)):
        found[0].count_call(found[1])


def _has_spilled(root: Any) -> bool:
    wrappers = (one for entry in entries({"": root}) for one in entry.wrappers())
    return any(one._reference.weight.source().is_packed() for one in wrappers)
