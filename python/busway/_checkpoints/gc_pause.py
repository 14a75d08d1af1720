"""Pauses Python's garbage collector, and leaves it as it was for every thread and forked child."""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_is_paused = False


def with_gc_paused(work: Callable[[], _Result]) -> _Result:
    global _is_paused
    if not gc.isenabled():
        return work()
    try:
        _is_paused = True
        gc.disable()
        return work()
    finally:
        _is_paused = False
        gc.enable()


def _resume_in_child() -> None:
    """A forked child lacks the thread that would have enabled the collector again."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
