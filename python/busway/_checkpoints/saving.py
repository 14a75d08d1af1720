"""`save`: a state of arrays and plain values to safetensors files."""

import numbers
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from .. import _native
from .._imports import imported_module, is_compiling
from .arrays import Arrays, UnsupportedArray
from .background import Background, latest
from .encoding import KEY, Encoder
from .progress import Progress, is_exiting

Path = str | os.PathLike[str]


@overload
def save(
    state: Any,
    path: Path,
    *,
    wait: Literal[False],
    vram: int | str = 0,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> Future[None]: ...
@overload
def save(
    state: Any,
    path: Path,
    *,
    wait: bool = True,
    vram: int | str = 0,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> Future[None] | None: ...
def save(
    state: Any,
    path: Path,
    *,
    wait: bool = True,
    vram: int | str = 0,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> Future[None] | None:
    """Writes arrays, numbers and strings, nested in any way, as safetensors.

    Whatever happens, the path holds the whole old checkpoint or the whole new one.

    Args:
        path: A file, or a folder for `model.safetensors` or shards. A new path without an
            extension is a folder.
        wait: If false, it returns a future as soon as the program may change the arrays again.
        vram: Spare GPU memory, such as "8GB". Without `wait`, that much of the state is copied
            within the GPU, which takes milliseconds.
        metadata: Strings for the files' headers.
        max_shard_size: Such as "5GB". A larger state is split into files of at most this size.
    """
    if is_compiling():
        from .._compiled import run_eagerly

        options = {"wait": wait, "vram": vram, "metadata": metadata}
        return run_eagerly(save, state, path, max_shard_size=max_shard_size, **options)  # type: ignore[no-any-return]
    return save_with(Encoder, state, path, wait, vram, metadata, max_shard_size)


def save_with(
    encoder_class: type[Encoder],
    state: Any,
    path: Path,
    wait: bool = True,
    vram: int | str = 0,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    *,
    is_file: bool = False,
) -> Future[None] | None:
    """As `save`. With `is_file`, a new path without an extension is a file too."""
    spare = _size("vram", vram or 0, _native.parse_vram)
    limit = None if max_shard_size is None else _size("max_shard_size", max_shard_size)
    header = _header(metadata or {})
    place, is_folder = _destination(path, limit, is_file)
    # Nothing would wait for a thread that starts during the exit.
    blocks = wait or is_exiting()
    with latest.lock:
        latest.wait()
        spare = 0 if blocks else spare
        future = _Job(encoder_class(state), place, is_folder, limit, spare, header).run(blocks)
    if future is None and not wait:
        future = Future()
        future.set_result(None)
    return future


def empty_cache() -> None:
    """Frees the host memory that `save` keeps for the next snapshot, after any running save."""
    with latest.lock:
        latest.wait()
        _native.empty_cache()
    if dcp := imported_module("busway.dcp"):
        dcp._spare_snapshots.clear()


class _Job:
    def __init__(
        self,
        encoder: Encoder,
        path: str,
        is_folder: bool,
        max_shard_size: int | None,
        vram: int,
        header: dict[str, str],
    ) -> None:
        self._path, self._header, self._encoder = path, header, encoder
        self._arrays = Arrays(self._encoder.arrays, vram)
        try:
            self._save = _native.Save(self._arrays, path, is_folder, max_shard_size)
        except UnsupportedArray as error:
            name = self._encoder.name_of(error.position)
            raise TypeError(f"cannot save {name!r}: {error}") from None

    def run(self, blocks: bool) -> Future[None] | None:
        try:
            self._arrays.wait_for_queued_work()
            with Progress("saving", self._save.nbytes) as progress:
                if not blocks:
                    return self._run_in_background(progress)
                self._start_writer()
                self._save.take_snapshot(False, lambda: progress.show(self._save.written()))
                while not self._save.wait():
                    progress.show(self._save.written())
                return None
        except BaseException:
            self._save.cancel()
            raise
        finally:
            self._arrays.release_state()

    def _run_in_background(self, progress: Progress) -> Future[None]:
        background = Background(self._save, self._path)

        def on_progress() -> None:
            # The header is made only now, while the GPU is busy copying.
            background.start(self._start_writer, self._arrays.release_vram)
            progress.show(self._save.written())

        # A writer that fails releases this early, while the snapshot may still be filling it.
        _spare = self._arrays.spare
        try:
            self._save.take_snapshot(True, on_progress)
            on_progress()
        except BaseException:
            background.abandon()
            raise
        latest.set(background.future)
        return background.future

    def _start_writer(self) -> None:
        try:
            origins = self._arrays.origins(self._save.gpus())
            names, structure = self._encoder.finish(self._save.numbers(), origins)
        except BaseException:
            # The snapshot may be waiting for the writer.
            self._save.cancel()
            raise
        self._save.start(names, self._header | {KEY: structure})


def _size(name: str, size: object, parse: Callable[[str], int] = _native.parse_size) -> int:
    if isinstance(size, str):
        return parse(size)
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{name}={size!r} is no size. Give bytes, or a string such as '5GB'")
    if not 0 <= float(size) < 2**63 or float(size) % 1 or (size == 0 and name != "vram"):
        raise ValueError(f"{name}={size!r} is no size. Give bytes, or a string such as '5GB'")
    return int(float(size))


def _header(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata takes only strings. Put {key!r} in the state instead")
        if key.partition(".")[0] == KEY:
            raise ValueError(f"the metadata key {key!r} is busway's own. Choose another")
        (key + value).encode()
    # transformers 4 refuses a file without a format.
    return {"format": "pt", **metadata}


def local_path(path: Path) -> str:
    text = os.path.expanduser(os.fsdecode(path))
    if re.match(r"[a-z][a-z0-9+]+://", text):
        raise ValueError(f"{text!r} is a URL. Give a path on a local or mounted file system")
    if not text:
        raise ValueError("the path is empty. Name a file or a folder")
    return text


def _destination(path: Path, max_shard_size: int | None, is_file: bool) -> tuple[str, bool]:
    """The real path, and whether it is a folder."""
    text = local_path(path)
    real, extension = os.path.realpath(text), os.path.splitext(text)[1]
    if os.path.isdir(real) or text.endswith("/"):
        return real, True
    if max_shard_size is None:
        return real, not (extension or is_file or os.path.exists(real))
    if extension == ".safetensors" or os.path.exists(real):
        raise ValueError(f"max_shard_size needs a folder, and {text!r} names a file")
    return real, True
