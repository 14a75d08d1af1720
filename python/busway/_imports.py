"""Finds the modules that the program has imported, without importing any.

This is the only file that reads `sys.modules`, and it keeps Dynamo from tracing those reads.
Dynamo iterates over any dict that it traces, and fails if that iteration imports a module.
"""

import sys
from typing import Any


def _has_torch_compiler() -> bool:
    # Most programs never import Dynamo, and for them this is one look-up.
    return "torch._dynamo" in sys.modules and hasattr(
        sys.modules.get("torch.compiler"), "is_dynamo_compiling"
    )


# This is what `torch.compiler.assume_constant_result` does: Dynamo calls it instead of tracing it.
_has_torch_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    if not _has_torch_compiler():
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()  # type: ignore[no-any-return]


def imported_module(name: str) -> Any:
    """The module, or `None` if the program has not imported it."""
    if is_compiling():
        import torch

        return torch.compiler.disable(imported_module)(name)
    return sys.modules.get(name)


def is_torch_module(kind: type) -> bool:
    return issubclass(kind, getattr(imported_module("torch.nn"), "Module", ()))
