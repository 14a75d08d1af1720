"""Sorts a model's tensors into those that must stay on the GPU and those that may spill."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _frameworks, _native
from .._to_device import to_device
from .._to_host import to_host
from .operators import without_dispatch
from .plan import MIB
from .reference import Reference
from .streamer import Streamer
from .tensor import OffloadedTensor, swap
from .view import View
from .weight import Weight, allocated_size

# For a smaller weight, the host's overhead exceeds the time of the copy.
MIN_SPILL_BYTES = MIB

# A module, and its name for a tensor.
_Owner = tuple[Any, str]


class _Candidate(NamedTuple):
    parameter: Any
    owners: list[_Owner]
    weight: Weight
    view: View


def place(model: Any, budget: int, gpu: int | None) -> None:
    gpu = _frameworks.named("torch").current_gpu() if gpu is None else gpu
    with torch.inference_mode(False), torch.no_grad():
        fixed, candidates = _sort(model)
        streamer = Streamer(gpu, to_device(torch.empty(0, device="cpu"), gpu).device)
        fixed_size = sum(allocated_size(tensor) for tensor, _ in fixed)
        with without_dispatch():
            streamer.start([one.weight for one in candidates], budget, fixed_size)
        # A subclass may have its own implementation of `to`.
        is_plain = (Tensor, nn.Parameter).__contains__
        moved = [one.detach() if is_plain(type(one)) else None for one, _ in fixed]
        moved = to_device(moved, gpu) if any(one is not None for one in moved) else moved
        moved = [
            old.to(streamer.device) if new is None else new
            for (old, _), new in zip(fixed, moved, strict=True)
        ]
        _native.synchronize(gpu)

        # Nothing below can fail, so the model changes wholly or not at all.
        for (old, owners), new in zip(fixed, moved, strict=True):
            _replace(old, new, owners)
        if streamer.is_profiling:
            _install(model, candidates, streamer)
        else:
            for parameter, owners, weight, view in candidates:
                _replace(parameter, view.on(weight.resident), owners)


def _sort(model: Any) -> tuple[list[tuple[Any, list[_Owner]]], list[_Candidate]]:
    fixed, candidates = [], []
    for name, tensor, owners in _tensors(model):
        if isinstance(tensor, OffloadedTensor):
            raise ValueError("the model is offloaded already. Load it again for another budget")
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no data. Load the whole model into host memory first")
        if not _may_spill(tensor, owners):
            fixed.append((tensor, owners))
            continue
        # `to_host` waits for any queued copy that is filling the parameter.
        dense = to_host(tensor.detach()).resolve_conj().resolve_neg()
        view = View.of(torch.empty_like(dense, device="meta"))
        dense = dense if dense.stride() == view.strides else dense.clone()
        is_table = all(isinstance(module, nn.Embedding) for module, _ in owners)
        weight = Weight(name, dense.as_strided([dense.numel()], [1]), is_table)
        candidates.append(_Candidate(tensor, owners, weight, view))
    return fixed, candidates


def _install(model: Any, candidates: list[_Candidate], streamer: Streamer) -> None:
    """Resident weights are wrapped too, until the streamer has seen how they are used."""
    modules = dict.fromkeys([model])
    for parameter, owners, weight, view in candidates:
        wrapped = OffloadedTensor.wrap(Reference(streamer, weight, view))
        wrapped.__dict__ = {**vars(parameter), **vars(wrapped), "_is_param": True}
        # As `module.cuda()` does, this keeps the object that an optimizer or a list may hold.
        _assign(parameter if swap(parameter, wrapped) else wrapped, owners)
        modules.update(dict.fromkeys(module for module, _ in owners))
    for module in modules:
        module._register_state_dict_hook(_allow_saving)
    # The references are weak, so that the GPU memory is freed with the model.
    streamer.on_placed = partial(_unwrap_resident, weakref.WeakSet(modules))


def _allow_saving(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in reversed(state):
        if not key.startswith(prefix):
            break
        value = state[key]
        if isinstance(value, OffloadedTensor) and not isinstance(value, nn.Parameter):
            value._reference = value._reference._replace(snapshots=[])


def _unwrap_resident(modules: "weakref.WeakSet[Any]") -> None:
    """Replaces resident wrappers that only modules hold with ordinary parameters, for speed."""
    places: dict[int, list[_Owner]] = {}
    for module in modules:
        for key in module._parameters:
            places.setdefault(id(module._parameters[key]), []).append((module, key))
    for owners in places.values():
        module, key = owners[0]
        old = module._parameters[key]
        if isinstance(old, OffloadedTensor) and old.is_final():
            plain, is_held = old.unwrapped(old._reference.weight.resident), weakref.ref(old)
            del old
            _assign(plain, owners)
            if is_held() is not None:
                _assign(is_held(), owners)


def _replace(old: Any, new: Any, owners: list[_Owner]) -> None:
    parameter = None
    if isinstance(old, nn.Parameter) and type(new) is Tensor:
        # It is changed in place, so that it keeps its class and attributes.
        old.requires_grad, old.grad, old.data = False, None, new
        parameter = old
    elif isinstance(old, nn.Parameter):
        parameter = (
            new.requires_grad_(False) if isinstance(new, nn.Parameter) else nn.Parameter(new, False)
        )
    for module, key in owners:
        if key in module._parameters:
            module._parameters[key] = new if parameter is None else parameter
        else:
            module._buffers[key] = new


def _assign(parameter: Any, owners: list[_Owner]) -> None:
    for module, key in owners:
        module._parameters[key] = parameter


def _tensors(model: Any) -> list[tuple[str, Any, list[_Owner]]]:
    """Each parameter and buffer once, with its name and every module that holds it."""
    found: dict[int, tuple[str, Any, list[_Owner]]] = {}
    for path, module in model.named_modules():
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                name = f"{path}.{key}".lstrip(".")
                found.setdefault(id(tensor), (name, tensor, []))[2].append((module, key))
    return list(found.values())


def _may_spill(tensor: Any, owners: list[_Owner]) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided and tensor.is_cpu
    is_plain = is_plain and not tensor.is_quantized and not any(getattr(tensor, "names", ()))
    # Recurrent layers and embeddings with a `max_norm` write to their weights in every pass.
    is_only_read = not any(
        key in module._buffers
        or isinstance(module, nn.RNNBase)
        or getattr(module, "max_norm", None)
        for module, key in owners
    )
    return is_plain and is_only_read and allocated_size(tensor) >= MIN_SPILL_BYTES
