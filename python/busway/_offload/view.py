"""The layout of a tensor's elements within its storage."""

from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    # These two are in elements.
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: Any) -> "View":
        return cls(
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            tensor.storage_offset(),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def on(self, flat: Any) -> Any:
        """The tensor with this view of `flat`, which starts where its storage does."""
        if flat.dtype is not self.dtype:
            flat = flat_view(flat.untyped_storage(), self.dtype)
        tensor = flat.as_strided(self.shape, self.strides, self.offset)
        return self.with_bits(tensor) if self.is_conj or self.is_neg else tensor

    def with_bits(self, tensor: Any) -> Any:
        if self.is_conj:
            torch._C._set_conj(tensor, True)
        if self.is_neg:
            torch._C._set_neg(tensor, True)
        return tensor

    def byte_range(self) -> tuple[int, int]:
        """The start of its first element, and the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        count = 0 if 0 in self.shape else last + 1
        return self.offset * self.dtype.itemsize, (self.offset + count) * self.dtype.itemsize

    def is_dense_in(self, nbytes: int) -> bool:
        """Whether it shows each element of a storage of this size once, as it is."""
        count = 1
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and step != count:
                return False
            count *= size
        is_plain = not (self.offset or self.is_conj or self.is_neg)
        return is_plain and bool(count * self.dtype.itemsize == nbytes)

    def moved(self, nbytes: int) -> "View":
        return self._replace(offset=self.offset + nbytes // self.dtype.itemsize)


def flat_view(storage: Any, dtype: Any) -> Any:
    """All of the storage as a 1-D tensor. It can be written to in any mode."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
