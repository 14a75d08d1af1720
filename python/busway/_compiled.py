"""Under `torch.compile`, busway's copies become PyTorch's own, which can go into a graph.

Dynamo traces this file, so it uses nothing native or cached outside `_targets`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from . import _options
from ._frameworks import for_torch

_CONSTANTS = (bool, int, float, str, bytes, type(None))


def to_device(eager: Callable[..., Any], data: Any, device: Any, dtype: Any, framework: Any) -> Any:
    if framework not in (None, "torch") or not _has_only_tensors(data):
        return run_eagerly(eager, data, device, dtype=dtype, framework=framework)

    def copy(tensor: Any) -> Any:
        gpu, narrow = _targets(device, dtype, tensor.dtype)
        return for_torch.copy_to_gpu(tensor, gpu).to(narrow)

    return _pytree.tree_map_only(torch.Tensor, copy, data)


def to_host(eager: Callable[..., Any], data: Any, dtype: Any, out: Any) -> Any:
    if out is not None or not _has_only_tensors(data):
        return run_eagerly(eager, data, dtype=dtype, out=out)

    def copy(tensor: Any) -> Any:
        return tensor.to(_targets(None, dtype, tensor.dtype)[1]).cpu() if tensor.is_cuda else tensor

    return _pytree.tree_map_only(torch.Tensor, copy, data)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _has_only_tensors(data: Any) -> bool:
    arrays = [leaf for leaf in _pytree.tree_leaves(data) if not isinstance(leaf, _CONSTANTS)]
    return len(arrays) > 0 and all(isinstance(array, torch.Tensor) for array in arrays)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _targets(device: Any, dtype: Any, own_dtype: Any) -> tuple[int | None, Any]:
    name = _options.narrowing(dtype).of(str(own_dtype).removeprefix("torch."))
    return _options.gpu_number(device), getattr(torch, name)
