"""Uploads only the rows that are read from a table, such as an embedding, on the host."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .._to_device import to_device
from .._to_host import to_host
from .view import View

# Longer rows are uploaded one by one. Shorter ones are gathered on the CPU first.
_LONG_ROW_BYTES = 256 << 10
# Libraries choose a kernel by the alignment of its operands, up to this.
_ALIGNMENT = 256


def sender(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Callable[[Any, int], Any] | None:
    """For a lookup of rows, a function from the host's table and a GPU number to the result."""
    table, index, *options = args
    if operator is torch.ops.aten.embedding.default:
        if type(index) is not torch.Tensor:
            return None
        return lambda host, gpu: to_device(operator(host, to_host(index), *options, **kwargs), gpu)
    is_lookup = len(index) == 1 and type(index[0]) is torch.Tensor and table.is_contiguous()
    if is_lookup and index[0].dtype in (torch.int32, torch.int64):
        return partial(_indexed, index[0]) if 0 < 2 * index[0].numel() <= len(table) else None
    return None


def _indexed(index: Any, table: Any, gpu: int) -> Any:
    index = to_host(index)
    if index.dim() == 0 or table[0].nbytes < _LONG_ROW_BYTES:
        return to_device(torch.ops.aten.index(table, [index]), gpu)
    rows = to_device([table[row] for row in index.flatten().tolist()], gpu)
    return torch.stack(rows).unflatten(0, index.shape)


def send_view(table: Any, view: View, gpu: int) -> tuple[Any, int]:
    """The view on the GPU, and the offset in the table of the bytes that were sent."""
    start, end = view.byte_range()
    start -= start % _ALIGNMENT
    size = table.itemsize
    return view.moved(-start).on(to_device(table[start // size : -(-end // size)], gpu)), start
