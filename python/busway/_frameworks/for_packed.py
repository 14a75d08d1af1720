"""The adapter for `Packed`, the compressed arrays that `busway.pack` makes."""

from collections.abc import Callable
from typing import Any

from .base import Framework


class PackedArrays(Framework):
    name = "packed"

    def __init__(self, named: Callable[[str], Framework]) -> None:
        self._named = named

    def framework_of(self, array: Any) -> Framework:
        """The framework of the array that was packed."""
        return self._named(array.framework)

    def export_from_host(self, arrays: list[Any]) -> list[Any]:
        return arrays

    def fetch(self, array: Any) -> Any:
        return array._unpack(self.framework_of(array).on_host)
