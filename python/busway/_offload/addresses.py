"""What an offloaded tensor gives for its address and its storage.

Libraries compare addresses to find tied weights, often after they have changed the model, so asking
for one cannot be refused. Using one is.
"""

from typing import Any, NoReturn

from . import saving
from .reference import Reference
from .weight import Weight

NO_MEMORY = (
    "it has no fixed memory to share. Use a clone() of it. For a custom kernel, "
    "move its module to the GPU before busway.offload, which then leaves it there"
)


def address(reference: Reference, offset: int) -> "int | OffloadedAddress":
    """The address of a byte. Saving needs a real one, so `state_dict` values use a snapshot."""
    if reference.snapshots is None:
        return OffloadedAddress(reference.weight, offset)
    reference.snapshots[:] = [flat := saving.snapshot(reference)]
    return int(flat.data_ptr()) + offset


class OffloadedAddress:
    """An address that can be compared with another, but not used as a number."""

    def __init__(self, weight: Weight, offset: int) -> None:
        self._weight, resident = weight, weight.resident
        # An ordinary tensor may share a resident weight's memory.
        self._key = (weight, offset) if resident is None else resident.data_ptr() + offset

    def __eq__(self, other: object) -> bool:
        return bool(self._key == (other._key if isinstance(other, OffloadedAddress) else other))

    def __hash__(self) -> int:
        return hash(self._key)

    def _refuse(self, *_: object) -> NoReturn:
        raise self._weight.unsupported(NO_MEMORY)

    __index__ = __int__ = __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = _refuse
    # ctypes asks for this.
    _as_parameter_ = property(_refuse)


class OffloadedStorage:
    """A storage that has an address and a size, but cannot be read or written."""

    def __init__(self, reference: Reference, device: Any) -> None:
        self._reference, self.device = reference, device

    def data_ptr(self) -> "int | OffloadedAddress":
        return address(self._reference, 0)

    def nbytes(self) -> int:
        return int(self._reference.weight.nbytes)

    size = __len__ = nbytes

    def _refuse(self, *_: object) -> NoReturn:
        raise self._reference.weight.unsupported(NO_MEMORY)

    __getattr__ = __getitem__ = __setitem__ = _refuse
