"""Unpickles what `torch.save` wrote, with only functions that build plain data."""

import io
import pathlib
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

from .. import _native
from .._tree import MAX_DEPTH
from .decoding import numpy_value, torch_value
from .gc_pause import with_gc_paused
from .omegaconf_nodes import Node, NodeClasses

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
    """Gives `torch.__version__` as a string. A pickle could misuse `str`, which loads codecs."""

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


class Unpickler(pickle.Unpickler):
    # A storage stays the tuple that describes it, which costs no call into Python.
    persistent_load: Any = staticmethod(tuple)

    def __init__(self, data: bytes, tensor: Callable[..., Any]) -> None:
        # From a reader without `peek`, each instruction would take a call.
        super().__init__(io.BufferedReader(io.BytesIO(data), 1 << 16), encoding="utf-8")
        self._tensor, self.node_classes = tensor, NodeClasses()

    def load(self) -> Any:
        # The memo keeps every object alive, so a garbage collection would only cost time.
        return with_gc_paused(self._load_and_clear_memo)

    def _load_and_clear_memo(self) -> Any:
        value = super().load()
        self.memo.clear()
        return value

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
        if node_class := self.node_classes.find(module, name):
            return node_class
        raise Refused(
            f"it needs {full!r}, and busway runs no code from a file. "
            "If you trust it, use torch.load(weights_only=False)"
        )


def _pickled_size(value: Any) -> int:
    """The fewest bytes that a value takes in a pickle, without the values that it holds."""
    if isinstance(value, str | bytes | bytearray):
        return 1 + len(value)
    if isinstance(value, numpy.ndarray):
        return 1 + int(value.nbytes)
    return 1 + value.bit_length() // 8 if isinstance(value, int) else 1


class Copier:
    """Copies a pickle's value, with an array in place of each stored tensor.

    A shared value is copied once, but counts towards the limits wherever it occurs. The check in
    Rust cannot see all those places, since a config's node may be filled after its last use.
    """

    def __init__(self, arrays: dict[int, Any], max_size: int | None) -> None:
        """`arrays` has each stored tensor's array under that tensor's `id`.

        `max_size` is in bytes, and is `None` for a pickle without nodes.
        """
        self._copies, self._max_size = arrays, max_size
        # The size of each value that has been copied, and how deep it is nested.
        self._extents: dict[int, tuple[int, int]] = {}
        self._size = self._deepest = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._copies:
            size, height = self._extents.get(id(value), (0, 0))
            self._count(size, depth + height)
            return self._copies[id(value)]
        size_before, deepest_before, self._deepest = self._size, self._deepest, 0
        self._count(0, depth + 1)
        new = self._copies[id(value)] = self._rebuild(value, depth)
        self._add_sizes([new])
        self._extents[id(value)] = self._size - size_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return new

    def _add_sizes(self, values: Any) -> None:
        if self._max_size:
            self._size += sum(map(_pickled_size, values))

    def _count(self, size: int, depth: int) -> None:
        self._size, self._deepest = self._size + size, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise Refused(f"it is nested over {MAX_DEPTH} deep, or holds itself. Use torch.load")
        if self._max_size and self._size > self._max_size:
            raise Refused("it repeats its own parts over a hundred times. Use torch.load")

    def _copy_each(self, items: Any, depth: int) -> list[Any]:
        self._add_sizes(items)
        # A model's thousands of names and tensors then take no step in Python each.
        kinds = set(map(type, items))
        if kinds <= _SCALARS:
            return list(items)
        if kinds == {_native.StoredTensor}:
            return list(map(self._copies.__getitem__, map(id, items)))
        return [self.copy(item, depth + 1) for item in items]

    def _rebuild(self, value: Any, depth: int) -> Any:
        kind, each = type(value), self._copy_each
        new: Any = value
        if kind in (list, tuple, set, frozenset):
            new = kind(each(value, depth))
        elif kind is deque:
            new = deque(each(value, depth), value.maxlen)
        elif isinstance(value, dict):
            new = defaultdict(value.default_factory) if isinstance(value, defaultdict) else kind()
            keys, items = each(kind.keys(value), depth), each(kind.values(value), depth)
            for key, item in zip(keys, items, strict=True):
                new[key] = item
        elif kind is SimpleNamespace:
            new = SimpleNamespace()
        elif kind in (_Array, _Dtype):
            new = value.array if kind is _Array else value.dtype
        elif isinstance(value, Node) and id(value) in value.contents:
            content = value.contents[id(value)][1]
            # A node and its content are one level, but a chain of nodes must end too.
            new = self.copy(content, depth + isinstance(content, Node))
        elif issubclass(value if kind is type else kind, Node | _Version):
            if not (new := kind is type and getattr(value, "plain_type", None)):
                raise Refused("it holds a class or a type hint. Use torch.load")
        elif kind is _StorageType:
            raise Refused("it holds a storage that is no tensor. Use torch.load")
        if kind in (OrderedDict, SimpleNamespace):
            vars(new).update(zip(vars(value), each(vars(value).values(), depth), strict=True))
        return new
