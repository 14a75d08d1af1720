"""One large parameter, wherever it is."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._native import Packed
from .._pack import pack
from .._to_device import to_device
from .._to_host import to_host
from .plan import MIB, Item

# A module, and its name for the parameter.
Owner = tuple[Any, str]


def room_for(tensor: Any) -> int:
    """What PyTorch's allocator takes for it, with the gap that it leaves."""
    size = int(-(-tensor.numel() * tensor.element_size() // 512) * 512)
    if size <= MIB:
        return size
    # Middling tensors share segments of 20 MiB, and larger ones get whole pages.
    return 20 * MIB // (20 * MIB // size) if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB


class Weight(Item):
    def __init__(self, name: str, parameter: Any, owners: Sequence[Owner], is_table: bool) -> None:
        super().__init__(room_for(parameter), is_table)
        self.name, self.attributes = name, dict(vars(parameter))
        self.shape, self.strides, self.dtype = parameter.shape, parameter.stride(), parameter.dtype
        # Weak, so that the GPU's memory goes when the model does.
        self._owners = [(weakref.ref(module), key) for module, key in owners]
        # One of the two is set. On the host a table is a tensor, and any other weight is packed.
        self.host: Any = parameter.detach()
        self.resident: Any = None
        # Of all reads so far, a row's count one up and the whole's two down.
        self.row_score = 0
        self._copy: Callable[[], Any] = lambda: None

    def spill(self, gpu: int) -> None:
        now = self.host if self.resident is None else self.resident
        if self.is_table and isinstance(now, Packed):
            # The GPU unpacks many times as fast.
            now = to_device(now, gpu)
        self.host, self.resident = to_host(now) if self.is_table else pack(now, gpu), None

    def on_host(self) -> Any:
        """A copy, which is the same one for as long as it is kept, so that ties show."""
        if (copy := self._copy()) is None:
            now = self.host if self.resident is None else self.resident
            copy = now.clone() if (copy := to_host(now)) is now else copy
            self._copy = weakref.ref(copy)
        return copy

    def settle(self, gpu: int) -> None:
        if self.resident is None:
            self.host, self.resident = None, to_device(self.host, gpu)

    def install(self, parameter: Any) -> None:
        vars(parameter).update(self.attributes)
        for owner, key in self._owners:
            if (module := owner()) is not None:
                module._parameters[key] = parameter


def read_only(weight: Weight) -> RuntimeError:
    return RuntimeError(f"{weight.name} is offloaded, and cannot change. Change the model first")
