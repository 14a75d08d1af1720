"""`record`, `stats`, and the command that the wheel carries."""

import inspect
import json
import os
import shutil
import subprocess
import sys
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
        assert "HtoD pageable" in str(recording) and recording.html().startswith("<!DOCTYPE html>")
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


def test_force_keeps_the_old_file_if_nothing_was_recorded(tmp_path):
    file = tmp_path / "kept.busway"
    with busway.record(file):
        busway.to_device(SMALL)
    old = file.read_bytes()
    with busway.record(file, force=True):
        pass
    assert file.read_bytes() == old and list(tmp_path.iterdir()) == [file]
    with busway.record(file, force=True) as recording:
        busway.to_device([SMALL]), busway.to_device(SMALL)
    assert file.read_bytes() != old and uploads(recording.json()) == 2


@needs_test_driver
def test_another_profiler_is_named_in_the_error():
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


def test_the_library_and_the_run_share_one_thread_pool():
    code = """
import ctypes, pathlib
from conftest import call, use_context

def workers():
    names = (task / "comm" for task in pathlib.Path("/proc/self/task").iterdir())
    return sum(name.read_text() == "busway\\n" for name in names)

def through_the_driver():
    address, size, back = ctypes.c_size_t(), ctypes.c_size_t(data.nbytes), numpy.ones_like(data)
    use_context(0)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(data.ctypes.data), size)
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(back.ctypes.data), address, size)
    return [back]

def through_the_library():
    return [busway.to_host(busway.to_device(source)) for source in (data, busway.pack(data))]

data = numpy.random.default_rng(0).integers(100, size=16 << 20, dtype="int32")
for copy in {order}:
    # Threads start in the background, so the first copy may end before they have their names.
    for _ in range(3):
        assert all(numpy.array_equal(back, data) for back in copy())
    print(workers())
"""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core gets no worker threads")
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    counts = []
    for order in ("driver", "library"), ("library", "driver"):
        program = code.format(order=", ".join(f"through_the_{way}" for way in order))
        counts += run_python(program, "busway", "run", "--quiet", "--", PYTHONPATH=path).split()
    assert len(set(counts)) == 1 and int(counts[0]) > 0, counts


def test_the_command_is_native_and_of_this_version():
    assert Path(shutil.which("busway")).read_bytes().startswith(b"\x7fELF")
    assert (
        subprocess.check_output(["busway", "--version"], text=True).split()[1] == busway.__version__
    )
