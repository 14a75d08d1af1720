"""Uploads a compressed weight on a side stream, so that the copy overlaps compute."""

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
    """Starts the upload, into memory that is allocated on the current stream.

    That memory can be reused once the work that reads it is queued, so the host can run ahead of
    the GPU without taking more.
    """
    return _native.PendingUpload(packed, _ADAPTER, gpu, _ADAPTER.stream(gpu), _side_stream(gpu))


def claim(upload: _native.PendingUpload, gpu: int) -> Any:
    """The tensor, ready in the order of the current stream."""
    stream = _ADAPTER.stream(gpu)
    upload.claim(stream)
    if stream != upload.owner:
        upload.array.record_stream(torch.cuda.current_stream(gpu))
    return upload.array
