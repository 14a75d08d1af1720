"""`record` and `stats`, which profile from within Python, and the class of each report."""

import html
import json
import os
import shutil
import tempfile
import warnings
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any

from . import _native

_NVTX_VARIABLE = "NVTX_INJECTION64_PATH"


class _Result:
    """Prints as the command would, and shows as a page in Jupyter."""

    _HEIGHT = 720

    @cached_property
    def _rendered(self) -> tuple[str, str, str]:
        raise NotImplementedError

    def html(self) -> str:
        """The report as one self-contained HTML page."""
        return self._rendered[1]

    def json(self) -> dict[str, Any]:
        """The keys of the command's `--format json`."""
        return dict(json.loads(self._rendered[2]))

    def __repr__(self) -> str:
        return self._rendered[0].rstrip()

    def _repr_html_(self) -> str | None:
        # An iframe keeps the page's style and script apart from the notebook's.
        page, style = html.escape(self.html()), f"width:100%;height:{self._HEIGHT}px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


class Recording(_Result):
    """The result of `record`. Its report is available once the `with` block has ended."""

    def __init__(self, save: str | os.PathLike[str] | None, force: bool, contents: bool) -> None:
        if save is None:
            folder = tempfile.mkdtemp(prefix="busway-")
            weakref.finalize(self, _remove, folder, os.getpid())
            save = Path(folder, "recording.busway")
        self.path = Path(save).expanduser().absolute()
        """The recording's file, which is temporary unless `save` named it."""
        self._force, self._contents, self._has_ended = force, contents, False
        self._recorder: _native.Recorder | None = None

    def __enter__(self) -> "Recording":
        if self._recorder:
            raise RuntimeError("this recording has been used. Call busway.record() again")
        if os.path.lexists(self.path) and not (self._force and self.path.is_file()):
            raise FileExistsError(f"{self.path} exists. Give another name, or force=True")
        self._recorder = _native.Recorder(self.path, self._contents)
        os.environ.setdefault(_NVTX_VARIABLE, _native.__file__)
        return self

    def __exit__(self, *_: object) -> None:
        if os.environ.get(_NVTX_VARIABLE) == _native.__file__:
            del os.environ[_NVTX_VARIABLE]
        self._has_ended = True
        if self._recorder:
            self._recorder.stop()

    @cached_property
    def _rendered(self) -> tuple[str, str, str]:
        if not (self._recorder and self._has_ended):
            raise RuntimeError("the report is there once `with busway.record()` has ended")
        rendered = self._recorder.explain()
        for warning in json.loads(rendered[2])["warnings"]:
            warnings.warn(warning, stacklevel=4)
        return rendered

    def __repr__(self) -> str:
        return super().__repr__() if self._has_ended else "<busway recording, not yet ended>"

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self._has_ended else None


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def record(
    save: str | os.PathLike[str] | None = None, *, force: bool = False, contents: bool = False
) -> Recording:
    """Records this process's GPU work during a `with` block, as `busway record` does a command's.

    Args:
        save: Keeps the recording in this file, for `busway report` and `busway compare`.
        force: Lets `save` replace a file.
        contents: Hashes what is copied, to find repeated uploads and round trips.
    """
    return Recording(save, force, contents)


class Stats(_Result):
    """The result of `stats`."""

    _HEIGHT = 320

    def __init__(self, rendered: tuple[str, str, str]) -> None:
        self._rendered = rendered


class Placement(_Result):
    """The result of `placement`."""

    _HEIGHT = 480

    def __init__(self, rendered: tuple[str, str, str]) -> None:
        self._rendered = rendered


def stats() -> Stats:
    """The summary of `busway run` so far, over all of the command's processes.

    Under `busway env` it covers this process. Under neither, it raises `RuntimeError`.
    """
    rendered = _native.run_summary()
    if rendered is None:
        raise RuntimeError(
            "this version of busway is not speeding this process up. Start it with `busway run`, "
            "or see `busway env` for a notebook"
        )
    return Stats(rendered)
