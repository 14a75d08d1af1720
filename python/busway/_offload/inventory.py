"""Lists a model's tensors, and says which of them must stay on the GPU and why."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import quantised
from .plan import MIB
from .streamer import Streamer
from .tensor import OffloadedTensor
from .weight import allocated_size

# For a smaller weight, the host's overhead exceeds the time of the copy.
MIN_SPILL_BYTES = MIB

# The storages that the program itself put on the GPU, in a model that was otherwise on the host.
_KEPT: "weakref.WeakSet[Any]" = weakref.WeakSet()


@dataclass
class Entry:
    """A parameter or a buffer, with each module that holds it and that module's name for it."""

    root: str
    name: str
    tensor: Any
    owners: list[tuple[Any, str]] = field(default_factory=list)
    is_trainable: bool = False

    def modules(self) -> list[Any]:
        return [module for module, _ in self.owners]

    def is_table(self) -> bool:
        return all(isinstance(module, nn.Embedding) for module in self.modules())

    def assign(self, tensor: Any) -> None:
        self.tensor = tensor
        for module, key in self.owners:
            (module._parameters if key in module._parameters else module._buffers)[key] = tensor

    def wrappers(self) -> list[Any]:
        return [one for one in quantised.leaves(self.tensor) if isinstance(one, OffloadedTensor)]

    def scales(self) -> list[Any]:
        is_theirs = quantised.is_bitsandbytes(self.tensor)
        return quantised.scales(self.tensor, self.modules()) if is_theirs else []

    def reason_to_stay(self, leaf: Any) -> str | None:
        """The id of the reason why one of its dense tensors cannot spill, if there is one."""
        if isinstance(leaf, OffloadedTensor):
            return None
        if any(key in module._buffers for module, key in self.owners):
            return "buffer"
        if self.is_trainable:
            return "trainable"
        is_known = type(leaf) in (Tensor, nn.Parameter) or quantised.is_bitsandbytes(leaf)
        is_dense = leaf.layout is torch.strided and not leaf.is_quantized
        if not (is_known and is_dense) or any(getattr(leaf, "names", ())):
            return "unknown-type"
        if allocated_size(leaf) < MIN_SPILL_BYTES:
            return "small"
        # Recurrent layers and embeddings with a `max_norm` write to their weights in every pass.
        if any(
            isinstance(it, nn.RNNBase) or getattr(it, "max_norm", None) for it in self.modules()
        ):
            return "written"
        return "kept" if leaf.untyped_storage() in _KEPT else None


def entries(roots: dict[str, Any]) -> list[Entry]:
    """Each tensor once, in the order of the modules."""
    found: dict[int, Entry] = {}
    for root, model in roots.items():
        for path, module in model.named_modules(prefix=root):
            for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None:
                    entry = Entry(root, f"{path}.{key}".lstrip("."), tensor)
                    found.setdefault(id(tensor), entry).owners.append((module, key))
    for entry in found.values():
        if entry.tensor.is_meta or nn.parameter.is_lazy(entry.tensor):
            raise ValueError(
                f"{entry.name} has no data. Load the whole model into host memory first"
            )
        is_parameter = isinstance(entry.tensor, nn.Parameter)
        is_ordinary = is_parameter and not quantised.is_quantised(entry.tensor)
        entry.is_trainable = is_ordinary and entry.tensor.requires_grad
    return list(found.values())


def streamers(found: list[Entry]) -> list[Streamer]:
    """The streamer of each offloaded tensor, once."""
    wrappers = (one for entry in found for one in entry.wrappers())
    return list(dict.fromkeys(one._reference.streamer for one in wrappers))


def freeze_if_for_inference(found: list[Entry]) -> None:
    """Any loaded model requires gradients, so one that is to be trained must be mostly frozen."""
    sizes, trainable, freezing = Counter[str](), Counter[str](), set()
    for entry in found:
        if isinstance(entry.tensor, nn.Parameter):
            sizes[entry.root] += entry.tensor.numel()
            trainable[entry.root] += entry.tensor.numel() * entry.is_trainable
            # Quantised weights are frozen whatever the program intends.
            if not (entry.is_trainable or quantised.is_quantised(entry.tensor)):
                freezing.add(entry.root)
    for entry in found:
        is_adapter = entry.root in freezing and 2 * trainable[entry.root] < sizes[entry.root]
        is_head = bool(freezing) and 10 * trainable[entry.root] < sizes.total()
        entry.is_trainable &= is_adapter or is_head


def keep_on_gpu(found: list[Entry], roots: set[str]) -> None:
    """In those roots that are partly on the host, what is on the GPU will never spill."""
    movable = [
        (entry.root, leaf)
        for entry in found
        for leaf in quantised.leaves(entry.tensor)
        if entry.root in roots and entry.reason_to_stay(leaf) is None
    ]
    on_host = {root for root, leaf in movable if leaf.is_cpu}
    _KEPT.update(
        one.untyped_storage() for root, one in movable if root in on_host and not one.is_cpu
    )
