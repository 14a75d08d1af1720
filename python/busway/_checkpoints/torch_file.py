"""Reads the files of `torch.save`, without PyTorch and without running their code.

Each tensor becomes a place in the file.
"""

from typing import Any

from .. import _native
from .unpickling import Copier, Refused, Unpickler

# The files of PyTorch 1.5 and earlier start with a pickle of this number.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_torch_file(start: bytes) -> bool:
    """Takes a file's first 32 bytes. A safetensors header's length could begin in the same way."""
    return start[4:9] != b"\0\0\0\0{" and (start.startswith(b"PK\3\4") or _LEGACY_MAGIC in start)


class TorchFile:
    """Its `state` has a `StoredTensor` for each tensor, which tied ones share."""

    def __init__(self, path: str) -> None:
        self._file = _native.StoredFile(path)
        data = self._file.open_archive() if self._file.bytes_at(0, 2) == b"PK" else self._legacy()
        unpickler = Unpickler(data, self._file.tensor)
        try:
            self.state = unpickler.load()
        except NotImplementedError as error:
            raise Refused(f"it holds {error}. Use torch.load") from None
        has_nodes = unpickler.node_classes.has_nodes
        self._max_size = _native.max_unshared_len(len(data)) if has_nodes else None
        self.tensors, self.were_on_gpu = self._file.tensors, self._file.were_on_gpu

    def _legacy(self) -> bytes:
        """Five pickles come first: a magic number, a version, the system, the state, the keys."""
        pickles: list[bytes] = []
        for _ in range(5):
            pickles.append(self._file.pickle_at(sum(map(len, pickles))))
        sizes: dict[str, int] = {}

        def measure(storage: tuple[Any, ...], *_rest: object) -> None:
            _, kind, key, _, length, *view = storage
            if any(view):
                raise Refused("it is from before PyTorch 0.4. Use torch.load")
            sizes[key] = kind.size * int(length)

        # The storages' places follow from their sizes, which only the state's pickle gives.
        Unpickler(pickles[3], measure).load()
        end = sum(map(len, pickles))
        for key in Unpickler(pickles[4], measure).load():
            # Each starts with its length.
            start, end = end + 8, end + 8 + sizes[key]
            self._file.add_storage(key, start, end)
        return pickles[3]

    def build(self, arrays: list[Any]) -> Any:
        """The state, with one of these in place of each of `tensors`."""
        by_tensor = dict(zip(map(id, self.tensors), arrays, strict=True))
        return Copier(by_tensor, self._max_size).copy(self.state)
