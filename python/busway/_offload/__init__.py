"""`offload`. Its implementation is imported on first use, since that imports PyTorch."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .. import _native, _options
from .._imports import is_torch_module
from .._reports import Placement

_Model = TypeVar("_Model")

# A pipeline runs these components at every step, and the others once for each output.
_DENOISERS = ("transformer", "unet", "controlnet", "prior")


def offload(model: _Model, vram: str | int = "auto", device: Any = None) -> _Model:
    """Puts a PyTorch model on the GPU, within a budget. A second call changes the budget.

    Weights that do not fit stay on the host, compressed, and are prefetched. The model is
    changed in place and returned. After an error it is as it was.

    Args:
        model: A module, a diffusers pipeline, or a list or dict of modules that share the budget.
        vram: For weights and busway's buffers, such as `"14GiB"`. `"auto"` takes what is free, and
            gives room back as activations and the KV cache need it.
        device: Such as `1` or `"cuda:1"`. The default is PyTorch's current GPU.
    """
    roots = _roots_of(model)
    if isinstance(vram, str):
        budget = None if vram.strip().lower() == "auto" else _native.parse_vram(vram)
    else:
        budget = int(vram)
    is_pipeline = hasattr(model, "remove_all_hooks")
    if is_pipeline and any(hasattr(root, "_hf_hook") for root in roots.values()):
        raise ValueError("the pipeline's own offloading is on. Call its remove_all_hooks() first")
    from .group import Group
    from .hooks import attach

    busy = [name for name in roots if is_pipeline and name.startswith(_DENOISERS)]
    attach(Group(roots, budget, _options.gpu_number(device), busy))
    return model


def placement(model: Any) -> Placement:
    """Which of an offloaded model's weights are on the GPU, which have spilled, and why."""
    roots = _roots_of(model)
    from .summary import summarise

    return Placement(summarise(roots))


def _roots_of(model: Any) -> dict[str, Any]:
    """The outermost modules, by name."""
    if is_torch_module(type(model)):
        return {"": model}
    parts = dict(enumerate(model)) if isinstance(model, list | tuple) else model
    if isinstance(components := getattr(model, "components", None), Mapping):
        parts = {name: one for name, one in components.items() if is_torch_module(type(one))}
    is_valid = isinstance(parts, Mapping) and len(parts) > 0
    if not is_valid or not all(is_torch_module(type(one)) for one in parts.values()):
        raise TypeError(
            f"a {type(model).__name__} is no torch.nn.Module, diffusers pipeline, "
            "or list or dict of modules"
        )
    return {str(name): one for name, one in parts.items()}
