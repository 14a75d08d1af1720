"""A Lightning plugin that saves checkpoints in the background, with `busway.save`."""

import functools
import io
import os
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from . import _native, load
from ._checkpoints.background import latest
from ._checkpoints.contents import is_torch_file
from ._checkpoints.encoding import ExactEncoder
from ._checkpoints.saving import local_path, save_with
from ._imports import imported_module

# The two packages have separate classes, and a Trainer takes only its own.
if not imported_module("lightning") and (
    imported_module("lightning_fabric") or not find_spec("lightning")
):
    from lightning_fabric.plugins import TorchCheckpointIO
else:
    from lightning.fabric.plugins import TorchCheckpointIO

__all__ = ["CheckpointIO", "load_from_checkpoint"]

Module = TypeVar("Module")

# The plugin of the last background save, by its path. The Trainer's own plugin may be a wrapper.
_savers: WeakValueDictionary[str, "CheckpointIO"] = WeakValueDictionary()


def load_from_checkpoint(cls: type[Module], path: Any, **options: Any) -> Module:
    """`cls.load_from_checkpoint(path, **options)`, for the files of `CheckpointIO` too.

    Lightning's own method takes no plugin. The weights of those files come back on the host.
    """
    if _is_safetensors(path):
        state, path = load(path, "cpu"), io.BytesIO()
        torch.save(state, path)
        del state
        path.seek(0)
    return cls.load_from_checkpoint(path, **options)  # type: ignore[attr-defined, no-any-return]


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """For `Trainer(plugins=[CheckpointIO()])`. URLs and older checkpoints are left to Lightning.

    Args:
        vram: As in `busway.save`.
    """

    def __init__(self, vram: int | str = 0) -> None:
        super().__init__()
        self._vram = vram
        self._saving: Future[None] | None = None
        # Each is set once a checkpoint that Lightning has dropped has been dealt with.
        self._removals: list[threading.Event] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned process starts with no save of its own.
        return type(self), (self._vram,)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        self.teardown()
        # A `file://` URL is saved as a pickle, but its old file must also survive a failed save.
        local = re.sub("^(file|local)://", "", os.fspath(path))
        if _is_url(local) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        place = _resolved(local_path(local))
        if not _is_url(path):
            _wait_in_model_checkpoint()
            # A module is built again from its hyperparameters, so each must keep its class.
            save = functools.partial(save_with, ExactEncoder, checkpoint, is_file=True)
            try:
                if os.path.islink(place):
                    # `save` would follow the link, and replace the checkpoint that it leads to.
                    _replace_file(place, save)
                else:
                    self._saving = save(place, wait=False, vram=self._vram)
                    _savers.clear()
                    _savers[place] = self
                return
            except TypeError as error:
                loading = "Loading it may need weights_only=False"
                warnings.warn(f"busway uses torch.save for this: {error}. {loading}", stacklevel=2)
        # Writing straight to a file, `torch.save` would hide a full disk behind a `RuntimeError`.
        pickled = io.BytesIO()
        torch.save(checkpoint, pickled)
        # Lightning's own save would overwrite the old file if TMPDIR is on another file system.
        _replace_file(place, lambda new: Path(new).write_bytes(pickled.getbuffer()))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        self.teardown()
        if _is_safetensors(path):
            return load(path, "cpu")
        return super().load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        """Lightning asks at once, and the old checkpoint must stay until the new is on disk."""
        remove, is_over = super().remove_checkpoint, threading.Event()
        if self._saving is None:
            remove(path)
            return
        place = path if _is_url(path) else os.path.abspath(path)

        def remove_if_replaced(saving: Future[None]) -> None:
            try:
                # The base class's method does not count as collecting the error.
                if Future.exception(saving) is None:
                    remove(place)
            finally:
                is_over.set()

        self._removals.append(is_over)
        self._saving.add_done_callback(remove_if_replaced)

    def teardown(self) -> None:
        """Waits for the last save, and raises its error."""
        saving, self._saving = self._saving, None
        removals, self._removals = self._removals, []
        if saving:
            saving.result()
        for removal in removals:
            removal.wait()


def _resolved(path: Any) -> str:
    """The absolute path. A link at its end is not followed."""
    folder, name = os.path.split(os.path.expanduser(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _replace_file(place: str, write: Callable[[str], object]) -> None:
    def write_draft(new: str) -> None:
        try:
            write(new)
        except OSError as error:
            if error.errno is None:
                raise
            # The error names the draft, which is gone by the time that anyone reads it.
            raise OSError(error.errno, os.strerror(error.errno), place) from None

    _native.replace_file(place, write_draft)


def _is_url(path: Any) -> bool:
    return "://" in os.fspath(path)


def _is_safetensors(path: Any) -> bool:
    if _is_url(path):
        return False
    place = local_path(path)
    latest.wait_if_at(place)
    return not is_torch_file(place)


def _wait_in_model_checkpoint() -> None:
    """Has `ModelCheckpoint` wait for a file that is being written, and raise that save's error.

    It would otherwise give two checkpoints one name, or point last.ckpt at nothing.
    """
    for package in ("lightning.pytorch", "pytorch_lightning"):
        callback = getattr(imported_module(f"{package}.callbacks"), "ModelCheckpoint", object)
        for name in ("file_exists", "_link_checkpoint"):
            method = getattr(callback, name, None)
            if method and not hasattr(method, "waits_for_busway"):
                is_static = isinstance(vars(callback).get(name), staticmethod)
                waiting = _after_the_save(method)
                setattr(callback, name, staticmethod(waiting) if is_static else waiting)


def _after_the_save(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def waiting(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, str | os.PathLike) and (plugin := _savers.get(_resolved(value))):
                plugin.teardown()
        return method(*args, **kwargs)

    vars(waiting)["waits_for_busway"] = True
    return waiting
