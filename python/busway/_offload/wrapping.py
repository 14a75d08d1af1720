"""Puts offloaded tensors into a model's modules, and ordinary ones back."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import quantised
from .inventory import Entry
from .reference import Reference
from .streamer import Streamer
from .tensor import OffloadedTensor, offloaded_class, swap
from .view import View, flat_view
from .weight import Weight

# The storages that busway has put on the GPU and then handed to ordinary tensors.
_PLACED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def substitute(entry: Entry, replace: Callable[[Any], Any], device: Any) -> None:
    """Replaces each dense tensor of the entry.

    As `module.cuda()` does, it keeps a parameter's object, which an optimizer or a list may hold.
    """
    old, is_parameter = entry.tensor, isinstance(entry.tensor, nn.Parameter)
    new = quantised.with_leaves(old, replace)
    if is_parameter and isinstance(new, OffloadedTensor):
        new = _as_parameter(old, new)
    elif is_parameter and type(new) is Tensor:
        grad = old.grad.to(device) if entry.is_trainable and old.grad is not None else None
        old.requires_grad, old.grad, old.data = entry.is_trainable, None, new
        old.grad, new = grad, old
    elif is_parameter:
        # `nn.Parameter` does the same for a subclass, but also dispatches, which may be off here.
        new._is_param = True
        new.requires_grad_(entry.is_trainable)
        new = old if new is not old and type(new) is type(old) and swap(old, new) else new
    entry.assign(new)
    if quantised.is_bitsandbytes(new):
        quantised.move_scales(new, entry.modules(), device)


def _as_parameter(old: Any, new: Any) -> Any:
    if new is old:
        return old
    new.__class__ = offloaded_class(quantised.plain_class(old))
    new.__dict__ = {**vars(old), **vars(new), "_is_param": True}
    return old if swap(old, new) else new


def wrapped(streamer: Streamer, weight: Weight, view: View) -> OffloadedTensor:
    return OffloadedTensor.wrap(Reference(streamer, weight, view))


def handed_over(weight: Weight) -> Any:
    """A resident weight's memory, for an ordinary tensor."""
    weight.note_change()
    _PLACED.add(weight.resident.untyped_storage())
    return weight.resident


def is_on_gpu(leaf: Any) -> bool:
    return not leaf.is_cpu or (leaf.layout is torch.strided and leaf.untyped_storage() in _PLACED)


def wrap_resident(found: list[Entry], streamer: Streamer) -> None:
    """Wraps the weights that are on the GPU and may spill, which changes none of their values."""
    plain = [
        (entry, leaf)
        for entry in found
        for leaf in quantised.leaves(entry.tensor)
        if not isinstance(leaf, OffloadedTensor) and entry.reason_to_stay(leaf) is None
    ]
    holders = Counter(leaf.untyped_storage() for _, leaf in plain)
    new: dict[int, Any] = {}
    for entry, leaf in plain:
        storage = leaf.untyped_storage()
        # Another library may write to memory that it has lent to PyTorch.
        is_own = holders[storage] == 1 and (storage.resizable() or storage in _PLACED)
        if is_on_gpu(leaf) and leaf.device == streamer.device and is_own:
            weight = Weight.of_resident(
                entry.name, flat_view(storage, leaf.dtype), entry.is_table()
            )
            new[id(leaf)] = wrapped(streamer, weight, View.of(leaf))
    for entry in {id(entry): entry for entry, leaf in plain if id(leaf) in new}.values():
        substitute(entry, lambda leaf: new.get(id(leaf), leaf), streamer.device)


def allow_saving(modules: Iterable[Any]) -> None:
    for module in modules:
        if _allow_saving not in module._state_dict_hooks.values():
            module._register_state_dict_hook(_allow_saving)


def _allow_saving(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in reversed(state):
        if not key.startswith(prefix):
            break
        if isinstance(value := state[key], Tensor) and not isinstance(value, nn.Parameter):
            for leaf in quantised.leaves(value):
                if isinstance(leaf, OffloadedTensor):
                    leaf._reference = leaf._reference._replace(snapshots=[])


def unwrapper(modules: Iterable[Any]) -> Callable[[], None]:
    """Its references are weak, so that the GPU memory is freed with the model."""
    return partial(_unwrap_resident, weakref.WeakSet(modules))


def _unwrap_resident(modules: "weakref.WeakSet[Any]") -> None:
    """Replaces resident wrappers that only modules hold with ordinary parameters, for speed."""
    places: dict[int, Entry] = {}
    for module in modules:
        for key, parameter in module._parameters.items():
            if parameter is not None:
                places.setdefault(id(parameter), Entry("", "", parameter)).owners.append(
                    (module, key)
                )
    parameter = None
    with torch.no_grad():
        for entry in places.values():
            _unwrap(entry, may_swap=False)


def unwrap(found: list[Entry]) -> None:
    """As `_unwrap_resident`, at a time when no operator is using them."""
    for entry in found:
        _unwrap(entry, may_swap=True)


def _unwrap(entry: Entry, may_swap: bool) -> None:
    def is_final(leaf: Any) -> bool:
        return isinstance(leaf, OffloadedTensor) and leaf.is_final()

    def plain(leaf: Any) -> Any:
        return leaf.unwrapped(handed_over(leaf._reference.weight)) if is_final(leaf) else leaf

    if is_final(entry.tensor):
        new = plain(entry.tensor)
        if not (may_swap and swap(entry.tensor, new)):
            is_held = weakref.ref(entry.tensor)
            entry.assign(new)
            if is_held() is not None:
                entry.assign(is_held())
        if quantised.is_bitsandbytes(entry.tensor) and not is_final(entry.tensor):
            quantised.move_scales(entry.tensor, entry.modules(), entry.tensor.device)
    elif any(map(is_final, quantised.leaves(entry.tensor))):
        with torch.inference_mode(False):
            substitute(entry, plain, entry.tensor.device)
