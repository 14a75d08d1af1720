"""The adapter for objects that have their own `to`, `cuda` and `cpu`, as PackedSequence has."""

import copy
from typing import Any

from .base import Framework


def _shallow_copy(item: Any) -> Any:
    """PyG's Data is moved in place, so it is copied first."""
    return copy.copy(item) if hasattr(type(item), "__copy__") else item


class TensorContainers(Framework):
    name = "torch"

    def dtype_name(self, array: Any) -> str:
        return ""

    def move(self, array: Any, gpu: int) -> Any:
        return _shallow_copy(array).to(f"cuda:{gpu}")

    def fetch(self, array: Any) -> Any:
        return _shallow_copy(array).cpu()
