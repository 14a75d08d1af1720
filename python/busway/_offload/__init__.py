"""`offload`. Its implementation is imported on first use, since that imports PyTorch."""

from typing import Any, TypeVar

from .. import _native, _options
from .._imports import is_torch_module

_Model = TypeVar("_Model")


def offload(model: _Model, vram: str | int, device: Any = None) -> _Model:
    """Puts a PyTorch model from host memory on the GPU for inference, within a budget.

    Weights that do not fit stay on the host, compressed, and are prefetched. The model is
    changed in place and returned. After an error it is as it was.

    Args:
        vram: For weights and busway's buffers, such as `"14GiB"`. Leave room beside it for
            activations and the KV cache.
        device: Such as `1` or `"cuda:1"`. The default is PyTorch's current GPU.
    """
    if not is_torch_module(type(model)):
        raise TypeError(f"a {type(model).__name__} is no torch.nn.Module. Give the model itself")
    budget = _native.parse_vram(vram) if isinstance(vram, str) else int(vram)
    from .placement import place

    place(model, budget, _options.gpu_number(device))
    return model
