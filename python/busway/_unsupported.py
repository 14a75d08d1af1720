"""The package's names on the platforms where busway cannot use a GPU. Each raises when called."""

from typing import Any, NoReturn

from . import _native
from ._imports import imported_module


class CudaError(RuntimeError):
    """The platform has no GPU support."""


class OutOfMemoryError(MemoryError):
    """Never raised here. It exists for the `except` clauses of portable programs."""


def _refuse(*_arguments: object, **_options: object) -> NoReturn:
    raise CudaError(_native.unsupported_reason())  # type: ignore[attr-defined]


def __getattr__(name: str) -> Any:
    package = imported_module("busway")
    if name not in package.__all__:
        raise AttributeError(f"module 'busway' has no attribute {name!r}")
    # A class stays a class, so that `isinstance` and annotations work.
    stub = type(name, (), {"__init__": _refuse}) if name[0].isupper() else _refuse
    return vars(package).setdefault(name, globals().get(name, stub))
