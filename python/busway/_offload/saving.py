"""Lets `torch.save`, pickle and safetensors read spilled weights from the host."""

from typing import Any

import torch

from .reference import Reference

# PyTorch's own taggers start at 10, and the lowest number is asked first.
_TAGGER_PRIORITY = 7


def snapshot(reference: Reference) -> Any:
    """A weight's values, which are saved as if from its GPU and so are loaded there."""
    streamer, weight = reference[:2]
    with streamer.lock:
        flat = weight.snapshot(streamer.gpu)
        if weight.resident is None:
            flat.untyped_storage()._busway_location = str(streamer.device)
    return flat


torch.serialization.register_package(
    _TAGGER_PRIORITY, lambda storage: getattr(storage, "_busway_location", None), lambda *_: None
)
