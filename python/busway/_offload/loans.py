"""Follows the GPU copies of spilled weights, which a view can keep alive."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from .weight import Weight, read_only, room_for


class _Loan(NamedTuple):
    weight: Weight
    size: int
    memory: "weakref.ref[Any]"
    # Shares the copy's count of writes, and none of its memory.
    witness: Any


class Loans:
    def __init__(self) -> None:
        self._open: list[_Loan] = []

    def new_copy(self) -> AbstractContextManager[object]:
        """For making a copy and adding it. Tensors of inference mode do not count writes."""
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

    def add(self, weight: Weight, copy: Any) -> None:
        witness = copy.detach()
        witness.data = copy.new_empty(0)
        memory = weakref.ref(copy.untyped_storage())
        self._open.append(_Loan(weight, room_for(copy), memory, witness))

    def size(self) -> int:
        return sum(loan.size for loan in self._open if loan.memory() is not None)

    def check(self) -> None:
        """Raises, once, for a write that would otherwise be lost."""
        written = [loan for loan in self._open if loan.witness._version]
        self._open = [
            loan for loan in self._open if loan.memory() is not None and not loan.witness._version
        ]
        if written:
            raise read_only(written[0].weight)
