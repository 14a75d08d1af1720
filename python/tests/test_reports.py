"""`record`, `stats`, and the command that the wheel carries."""

import inspect
import json
import shutil
import subprocess
from pathlib import Path

import busway
import numpy
import pytest
from conftest import needs_test_driver, run_python

SMALL = numpy.ones(1000, numpy.uint8)


def uploads(report):
    return report["devices"][0]["copies"]["HtoD/pageable"]["count"]


def test_each_block_gets_its_own_work_and_lines():
    for count in (300, 200):
        busway.to_device(SMALL)
        with busway.record() as recording:
            assert "not yet ended" in repr(recording)
            line = inspect.currentframe().f_lineno + 1
            kept = [busway.to_device(SMALL) for _ in range(count)]
        busway.to_device(SMALL)
        assert uploads(recording.json()) == len(kept) and recording.json()["warnings"] == []
        assert "-bound" in str(recording) and recording.html().startswith("<!DOCTYPE html>")
        assert recording._repr_html_().count("<") == 2
        if "site-packages" in busway.__file__:
            assert f"test_reports.py:{line} ".encode() in recording.path.read_bytes()
    folder = recording.path.parent
    del recording
    assert not folder.exists()


def test_only_a_block_with_contents_is_hashed():
    array = numpy.ones(1 << 16, numpy.uint8)
    hashed = []
    for contents in (False, True, False, True):
        with busway.record(contents=contents) as recording:
            for _ in range(20):
                busway.to_device(array)
        hashed.append(recording.json()["contents"])
    assert hashed[0] is hashed[2] is None
    assert [found["hashed_bytes"] for found in hashed[1::2]] == [20 * array.nbytes] * 2


def test_a_saved_recording_outlives_an_exception_and_opens_in_the_command(tmp_path):
    file = tmp_path / "my run.busway"
    with pytest.raises(KeyError), busway.record(file):
        busway.to_device(SMALL)
        raise KeyError
    with pytest.raises(FileExistsError), busway.record(file):
        pass
    with busway.record(), pytest.raises(RuntimeError, match="already"):
        busway.record(file, force=True).__enter__()
    printed = subprocess.check_output(["busway", "report", "--format", "json", file])
    assert uploads(json.loads(printed)) == 1
    assert list(tmp_path.iterdir()) == [file]


@needs_test_driver
def test_another_profiler_is_named():
    code = "try:\n busway.record().__enter__()\nexcept RuntimeError as error:\n print(error)"
    assert "Another profiler" in run_python(code, TEST_DRIVER_SUBSCRIBED="1")


def test_stats_follow_the_run():
    code = """
def small():
    return sum(left["count"] for left in busway.stats().json()["left_alone"])
before = small()
busway.to_device(b"bytes")
print(small() - before, busway.stats())
"""
    assert run_python(code, "busway", "run", "--quiet", "--").startswith("1 busway took over no")
    with pytest.raises(RuntimeError, match="busway run"):
        busway.stats()


def test_the_command_is_native_and_of_this_version():
    assert Path(shutil.which("busway")).read_bytes().startswith(b"\x7fELF")
    assert (
        subprocess.check_output(["busway", "--version"], text=True).split()[1] == busway.__version__
    )
