"""Reads the files of `torch.save`, without PyTorch and without running their code.

The unpickler gets only functions that build plain data. Each tensor becomes a place in the file.
"""

import io
import pathlib
import pickle
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

from .. import _native
from .._tree import MAX_DEPTH
from . import omegaconf_nodes
from .decoding import numpy_value, torch_value

MAX_PICKLE = 1_000_000_000
# The files of PyTorch 1.5 and earlier start with a pickle of this number.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}
_DTYPE_PREFIXES = ("bool", "int", "uint", "float", "bfloat", "complex")
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_SCALARS = {type(None), bool, int, float, str, bytes}


class Refused(ValueError):
    """Its message follows the file's name."""


def is_torch_file(start: bytes) -> bool:
    """Takes a file's first 32 bytes. A safetensors header's length could begin in the same way."""
    return start[4:9] != b"\0\0\0\0{" and (start.startswith(b"PK\3\4") or _LEGACY_MAGIC in start)


class _StorageType(NamedTuple):
    dtype: str
    size: int


class _Dtype:
    """NumPy trusts the state of a pickled dtype, so it gets only the name and the byte order."""

    def __init__(self, name: str, *_flags: object) -> None:
        self.dtype = numpy.dtype(str(name))

    def __setstate__(self, state: Any) -> None:
        if state[2] or state[3] or self.dtype.kind not in "biufcSU":
            raise Refused(f"it holds a NumPy array of {self.dtype}. Use torch.load")
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_arguments: object) -> None:
        self.array = None

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = numpy_value(dtype.dtype, shape, data, "F" if is_fortran else "C")


class _Version:
    """Gives `torch.__version__` as a string. `str` itself would take any value, and a codec."""

    # This keeps a pickle from setting attributes on the class.
    __setstate__ = None

    def __new__(cls, text: str) -> Any:
        return str.__str__(text)


def _bytes(data: Any = b"") -> bytes:
    # `bytes` itself would take a length.
    return bytes(memoryview(data))


def _tensor(value: Any, *_rest: object) -> Any:
    # Passing a container on would hide it from the limits on nesting.
    return value if isinstance(value, _native.StoredTensor) else None


def _tensor_of_dtype(tensor: Callable[..., Any], storage: tuple[Any, ...], *rest: Any) -> Any:
    kind = storage[1]._replace(dtype=str(rest[5]).removeprefix("torch."))
    return tensor((storage[0], kind, *storage[2:]), *rest[:5], *rest[6:])


# A pickle cannot change any of these classes.
_CLASSES: dict[str, Any] = {
    **{f"builtins.{it.__name__}": it for it in (dict, list, set, frozenset, int, float, complex)},
    **{f"collections.{it.__name__}": it for it in (OrderedDict, defaultdict, deque)},
    "builtins.long": int,
    "builtins.tuple": tuple,
    "builtins.Ellipsis": ...,
    "types.SimpleNamespace": SimpleNamespace,
    "argparse.Namespace": SimpleNamespace,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
    "numpy.ndarray": None,
    "torch.Tensor": None,
    "torch.torch_version.TorchVersion": _Version,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda data=b"": bytearray(_bytes(data)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "collections.Counter": Counter,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda dtype, data: numpy_value(dtype.dtype, None, data),
    "numpy._core.numeric._frombuffer": lambda data, dtype, shape, order: numpy_value(
        dtype.dtype, shape, data, order
    ),
    "torch.Size": lambda sizes: torch_value("Size", tuple(sizes)),
    "torch.device": lambda *parts: torch_value("device", ":".join(map(str, parts))),
    "torch._utils._rebuild_parameter": _tensor,
    "torch._utils._rebuild_parameter_with_state": _tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
}


class _Unpickler(pickle.Unpickler):
    # A storage stays the tuple that describes it, which costs no call into Python.
    persistent_load: Any = staticmethod(tuple)

    def __init__(self, data: bytes, tensor: Callable[..., Any]) -> None:
        # From a reader without `peek`, each instruction would take a call.
        super().__init__(io.BufferedReader(io.BytesIO(data), 1 << 16), encoding="utf-8")
        self._tensor, self._node_classes = tensor, omegaconf_nodes.Classes()

    def find_class(self, module: str, name: str) -> Any:
        full = f"{_MODULE_ALIASES.get(module, module)}.{name}"
        if full in _CLASSES:
            return _CLASSES[full]
        kind = name.removesuffix("Storage")
        if (
            module in ("torch", "torch.cuda", "torch.storage")
            and kind != name
            and kind in _STORAGES
        ):
            return _StorageType(*_STORAGES[kind])
        if module == "torch" and name.startswith(_DTYPE_PREFIXES):
            return torch_value("dtype", name)
        if full in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return self._tensor
        is_v3 = full == "torch._utils._rebuild_tensor_v3"
        if function := partial(_tensor_of_dtype, self._tensor) if is_v3 else _FUNCTIONS.get(full):
            # The pickle may set attributes on what it gets, so that is never the function itself.
            return lambda *arguments: function(*arguments)
        if node_class := self._node_classes.find(module, name):
            return node_class
        raise Refused(
            f"it needs {full!r}, and busway runs no code from a file. "
            "If you trust it, use torch.load(weights_only=False)"
        )


class TorchFile:
    """Its `state` has a `StoredTensor` for each tensor, which tied ones share."""

    def __init__(self, path: str) -> None:
        self._file = _native.StoredFile(path)
        data = self._archive() if self._file.bytes_at(0, 2) == b"PK" else self._legacy()
        try:
            self.state = _Unpickler(data, self._file.tensor).load()
        except NotImplementedError as error:
            raise Refused(f"it holds {error}. Use torch.load") from None
        self.tensors, self.were_on_gpu = self._file.tensors, self._file.were_on_gpu

    def _pickle_at(self, start: int, limit: int = MAX_PICKLE) -> bytes:
        try:
            return self._file.pickle_at(start, min(limit, MAX_PICKLE))
        except ValueError as error:
            raise Refused(error) from None

    def _archive(self) -> bytes:
        members = self._file.open_archive()
        if "data.pkl" not in members:
            raise Refused("it is a zip archive that torch.save did not write. Unpack it first")
        if "byteorder" in members and self._file.bytes_at(members["byteorder"][0], 3) == b"big":
            raise Refused("it is from a big-endian machine. Use torch.load")
        start, end, checksum = members["data.pkl"]
        data = self._pickle_at(start, end - start)
        # PyTorch can be told to leave the checksums out.
        if checksum not in (0, zlib.crc32(data)):
            raise Refused("its pickle is damaged. Fetch it again")
        return data

    def _legacy(self) -> bytes:
        """Five pickles come first: a magic number, a version, the system, the state, the keys."""
        pickles: list[bytes] = []
        for _ in range(5):
            pickles.append(self._pickle_at(sum(map(len, pickles))))
        sizes: dict[str, int] = {}

        def measure(storage: tuple[Any, ...], *_rest: object) -> None:
            _, kind, key, _, length, *view = storage
            if any(view):
                raise Refused("it is from before PyTorch 0.4. Use torch.load")
            sizes[key] = kind.size * int(length)

        # The storages' places follow from their sizes, which only the state's pickle gives.
        _Unpickler(pickles[3], measure).load()
        end = sum(map(len, pickles))
        for key in _Unpickler(pickles[4], measure).load():
            # Each starts with its length.
            start, end = end + 8, end + 8 + sizes[key]
            self._file.add_storage(key, start, end)
        return pickles[3]

    def build(self, arrays: list[Any]) -> Any:
        """The state, with one of these in place of each of `tensors`."""
        return _replaced(self.state, dict(zip(map(id, self.tensors), arrays, strict=True)), 0)


def _replaced(value: Any, known: dict[int, Any], depth: int) -> Any:
    """Copies a pickle's value. `known` has the copies so far, so a shared one is made once."""
    if (kind := type(value)) in _SCALARS:
        return value
    if id(value) in known:
        return known[id(value)]
    if depth == MAX_DEPTH:
        raise Refused(f"it is nested over {MAX_DEPTH} deep, or holds itself. Use torch.load")

    def each(items: Any) -> list[Any]:
        # A model's thousands of names and tensors then take no step in Python each.
        kinds = set(map(type, items))
        if kinds <= _SCALARS:
            return list(items)
        if kinds == {_native.StoredTensor}:
            return list(map(known.__getitem__, map(id, items)))
        return [_replaced(item, known, depth + 1) for item in items]

    new: Any = value
    if kind in (list, tuple, set, frozenset):
        new = kind(each(value))
    elif kind is deque:
        new = deque(each(value), value.maxlen)
    elif isinstance(value, dict):
        new = defaultdict(value.default_factory) if isinstance(value, defaultdict) else kind()
        for key, item in zip(each(kind.keys(value)), each(kind.values(value)), strict=True):
            new[key] = item
    elif kind is SimpleNamespace:
        new = SimpleNamespace()
    elif kind in (_Array, _Dtype):
        new = value.array if kind is _Array else value.dtype
    elif isinstance(value, omegaconf_nodes.Node) and id(value) in value.contents:
        new = _replaced(value.contents[id(value)][1], known, depth + 1)
    elif issubclass(value if kind is type else kind, omegaconf_nodes.Node | _Version):
        if not (new := kind is type and getattr(value, "plain_type", None)):
            raise Refused("it holds a class or a type hint. Use torch.load")
    elif kind is _StorageType:
        raise Refused("it holds a storage that is no tensor. Use torch.load")
    if kind in (OrderedDict, SimpleNamespace):
        vars(new).update(zip(vars(value), each(vars(value).values()), strict=True))
    known[id(value)] = new
    return new
