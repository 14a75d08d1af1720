"""Brings a weight to the GPU beside the model's work."""

from functools import cache
from typing import Any

import torch

from .. import _frameworks, _native

_ADAPTER = _frameworks.named("torch")


@cache
def _side_stream(gpu: int) -> int:
    """PyTorch's streams last as long as the process."""
    return int(torch.cuda.Stream(gpu, priority=-1).cuda_stream)


def send(packed: _native.Packed, gpu: int) -> _native.PendingUpload:
    """Its memory is the current stream's, and is reused once the work that reads it is queued.

    The host can then run ahead without taking more memory.
    """
    return _native.PendingUpload(packed, _ADAPTER, gpu, _ADAPTER.stream(gpu), _side_stream(gpu))


def claim(arrival: _native.PendingUpload, gpu: int) -> Any:
    """The tensor, ready in the order of the current stream."""
    stream = _ADAPTER.stream(gpu)
    arrival.claim(stream)
    if stream != arrival.home:
        arrival.array.record_stream(torch.cuda.current_stream(gpu))
    return arrival.array
