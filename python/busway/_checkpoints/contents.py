"""Opens a checkpoint of any kind, and reads all of it but its tensors."""

import json
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import _native
from . import torch_file
from .decoding import decode
from .encoding import FORMAT
from .unpickling import Refused

# Marks the folder of a distributed checkpoint, and lists its files.
DCP_METADATA = "dcp-metadata.safetensors"
_TORCH_EXTENSIONS = (".bin", ".ckpt", ".pt", ".pth")
_TORCH_INDEX = ".bin.index.json"
_RETRIES = 10
# What a damaged structure or pickle can raise.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
)


class Origin(NamedTuple):
    # It is `None` where the file does not say.
    framework: str | None
    is_on_gpu: bool


class Contents(NamedTuple):
    tensors: list[_native.StoredTensor]
    origins: list[Origin]
    # Gives the state, with one of these arrays in place of each tensor.
    build: Callable[[list[Any]], Any]


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise ValueError(f"cannot load {path!r}: {error}") from None
    except _DAMAGE as error:
        if str(error).startswith("cannot load"):
            raise
        raise ValueError(f"cannot load {path!r}: it is damaged ({error!r})") from None


def open_checkpoint(path: str) -> Contents:
    folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
    if folder != path and not path.endswith(".json"):
        return _open(path)
    # Another process may replace the files between the reading of one and the next.
    for _ in range(_RETRIES):
        before = _files_in(folder)
        try:
            return _open(path)
        except (FileNotFoundError, ValueError):
            if _files_in(folder) == before:
                raise
    return _open(path)


def _files_in(folder: str) -> set[tuple[str, int]] | None:
    try:
        with os.scandir(folder) as entries:
            return {(it.name, it.inode()) for it in entries if not it.name.startswith(".")}
    except OSError:
        return None


def _open(path: str) -> Contents:
    if os.path.isdir(path):
        path = _choose_in(path)
    if path.endswith(_TORCH_INDEX):
        found = _open_torch_shards(path)
    elif is_torch_file(path):
        found = _open_torch_file(path)
    else:
        found = _open_safetensors(path)

    def build(arrays: list[Any]) -> Any:
        with _reading(path):
            return found.build(arrays)

    return found._replace(build=build)


def is_torch_file(path: str) -> bool:
    return os.path.isfile(path) and torch_file.is_torch_file(
        _native.StoredFile(path).bytes_at(0, 32)
    )


def _choose_in(folder: str) -> str:
    """The folder itself if it has safetensors files, or else its file from `torch.save`."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if DCP_METADATA in names:
        raise ValueError(
            f"{folder!r} is a distributed checkpoint. "
            "Give busway.dcp.StorageReader to torch.distributed.checkpoint.load"
        )
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return folder
    found = [name for name in names if name.endswith(_TORCH_INDEX) or name == "pytorch_model.bin"]
    found = found or [name for name in names if name.endswith(_TORCH_EXTENSIONS)]
    if len(found) > 1:
        raise ValueError(f"cannot load {folder!r}: it has several checkpoints. Name one of {found}")
    return os.path.join(folder, *found) if found else folder


def _open_safetensors(path: str) -> Contents:
    names, tensors, text = _native.open_safetensors(path)
    origins = [Origin(None, True)] * len(names)
    flat = Contents(tensors, origins, lambda arrays: dict(zip(names, arrays, strict=True)))
    if text is None:
        return flat
    with _reading(path):
        structure = json.loads(text)
        if structure["format"] != FORMAT:
            raise Refused(f"it is in format {structure['format']!r}. Upgrade busway")
        entries = list(map(tuple, structure["arrays"]))
        # Tied arrays are read once.
        numbers = {entry: number for number, entry in enumerate(dict.fromkeys(entries))}
        stored = dict(zip(names, tensors, strict=True))
        if {entry[0] for entry in numbers} != stored.keys():
            # Another tool has added, dropped or renamed tensors, and kept the metadata.
            return flat
        known = {it: Origin(it[0], it[1] == "gpu") for it in {entry[1:] for entry in numbers}}
        positions = list(map(numbers.__getitem__, entries))
        return Contents(
            [stored[entry[0]] for entry in numbers],
            [known[entry[1:]] for entry in numbers],
            lambda arrays: decode(structure["state"], list(map(arrays.__getitem__, positions))),
        )


def _open_torch_file(path: str) -> Contents:
    with _reading(path):
        file = torch_file.TorchFile(path)
    origins = {is_on_gpu: Origin(None, is_on_gpu) for is_on_gpu in (False, True)}
    return Contents(file.tensors, list(map(origins.__getitem__, file.were_on_gpu)), file.build)


def _open_torch_shards(index: str) -> Contents:
    with open(index, "rb") as file, _reading(index):
        names = dict.fromkeys(json.load(file)["weight_map"].values())
        if outside := [name for name in names if os.path.isabs(name) or ".." in name.split("/")]:
            raise Refused(f"it names {outside[0]!r}, which is outside its folder")
    shards = [_open_torch_file(os.path.join(os.path.dirname(index), name)) for name in names]

    def build(arrays: list[Any]) -> dict[str, Any]:
        state, first = {}, 0
        for name, shard in zip(names, shards, strict=True):
            part = shard.build(arrays[first : first + len(shard.tensors)])
            if not isinstance(part, dict):
                raise Refused(f"its shard {name!r} holds a {type(part).__name__}, and no dict")
            state.update(part)
            first += len(shard.tensors)
        return state

    tensors = [tensor for shard in shards for tensor in shard.tensors]
    return Contents(tensors, [origin for shard in shards for origin in shard.origins], build)
