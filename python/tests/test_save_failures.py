"""A save never harms the last one: kills, full disks, exits and failures of the GPU."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent import futures
from functools import partial

import busway
import numpy
import pytest
from checkpoint_states import MIB, numbered, step_of
from conftest import driver, needs_test_driver
from safetensors.numpy import load_file, save_file

PRELUDE = f"""
import sys; sys.path.insert(0, {os.path.dirname(__file__)!r})
import busway, os, numpy
from checkpoint_states import MIB, numbered, step_of
path = sys.argv[1]
"""
LIMITS = [None, "2.5MiB", "3.5MiB", None, None, "1.5MiB"]


def command(code, path, *before):
    return [*before, sys.executable, "-c", PRELUDE + code, str(path)]


def run(code, path, *before, status=0):
    done = subprocess.run(command(code, path, *before), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def after_mounting(arguments):
    """The start of a command that runs with a mount of its own."""
    before = ["unshare", "-rm", "sh", "-c", f'mount {arguments} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*before, "true"]).returncode:
        pytest.skip("needs the right to mount")
    return before


def assert_whole_for_transformers(folder, steps):
    """It prefers the one file to the index."""
    if (folder / "model.safetensors").exists():
        arrays = load_file(folder / "model.safetensors").values()
        (step,) = {int(it) for array in arrays for it in (array.min(), array.max())}
        assert step in [it % 256 for it in steps]


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_a_kill_at_a_random_moment(tmp_path, name):
    limits = LIMITS if name == "folder" else [None]
    code = f"""
for step in range(step_of(path) + 1, 10**6):
    state, limit = numbered(step), {limits}[step % {len(limits)}]
    print(step, flush=True)
    busway.save(state, path, wait=False, max_shard_size=limit).result()
"""
    path, moments = tmp_path / name, random.Random(1)
    busway.save(numbered(0), path)
    for _ in range(8):
        with subprocess.Popen(command(code, path), stdout=subprocess.PIPE, text=True) as child:
            begun = [child.stdout.readline() for _ in range(2)]
            time.sleep(moments.uniform(0, 0.08))
            child.kill()
            last = int([*begun, *child.stdout][-1])
        assert step_of(path) in (last - 1, last)
    busway.save(numbered(0), path)
    left = [file.name for file in tmp_path.rglob("*") if file.is_file()]
    # A draft that was killed before it had its lock is empty, and is kept for an hour.
    assert [it for it in left if it != "new-lock"] == [name if "." in name else "model.safetensors"]


KILLER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
int raise(int);
static int calls;
#define KILL_BEFORE(name) int name(const char *a, const char *b) { \
    if (++calls == atoi(getenv("KILL_AT"))) raise(9); \
    return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, #name))(a, b); }
KILL_BEFORE(rename)
KILL_BEFORE(unlink)
"""


def kills(tmp_path, path, limit, prepare):
    """Saves step 2 after each `prepare`, and is killed one rename or removal later each time."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path / "killer.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(compiler, input=KILLER, text=True, check=True)
    code = f"busway.save(numbered(2), path, max_shard_size={limit!r})"
    variables = os.environ | {"LD_PRELOAD": str(library), "PYTHONDONTWRITEBYTECODE": "1"}
    for call in range(1, 20):
        prepare()
        done = subprocess.run(command(code, path), env=variables | {"KILL_AT": str(call)})
        yield
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0


@pytest.mark.parametrize("limits", [(None, "4MiB"), ("4MiB", "4MiB"), ("4MiB", None)], ids=str)
def test_a_kill_before_each_rename_and_removal(tmp_path, limits):
    path, steps = tmp_path / "folder", []
    save_old = partial(busway.save, numbered(1), path, max_shard_size=limits[0])
    for _ in kills(tmp_path, path, limits[1], save_old):
        steps.append(step_of(path))
        assert_whole_for_transformers(path, steps[-1:])
        # A copy has neither the hidden files nor the times.
        copy = tmp_path / f"copy {len(steps)}"
        shutil.copytree(path, copy, ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copy)
        assert step_of(copy) == steps[-1]
    assert steps == sorted(steps) and steps[:2] + steps[-1:] == [1, 1, 2]


def test_a_kill_while_shards_replace_another_tools_file_and_that_tools_next_save(tmp_path):
    path, found = tmp_path / "folder", []

    def save_plain(value):
        save_file({"plain": numpy.full(3, value)}, path / "model.safetensors")

    def prepare():
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        save_plain(1)

    def plain_value():
        state = busway.load(path, "cpu", framework="busway")
        return state["plain"][0] if "plain" in state else step_of(path)

    for _ in kills(tmp_path, path, "4MiB", prepare):
        found.append(plain_value())
        save_plain(3)
        try:
            assert plain_value() == 3
        except ValueError as error:
            assert "two checkpoints" in str(error)
    assert found == sorted(found) and found[:2] + found[-1:] == [1, 1, 2]


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_first_save_leaves_nothing_that_passes_for_a_checkpoint(tmp_path, exists):
    path, found = tmp_path / "folder", []

    def prepare():
        shutil.rmtree(path, ignore_errors=True)
        if exists:
            path.mkdir()

    for _ in kills(tmp_path, path, "4MiB", prepare):
        try:
            found.append(step_of(path))
        except (ValueError, FileNotFoundError):
            found.append(None)
            assert path.exists() == exists
    assert found.index(2) >= 4 and set(found[found.index(2) :]) == {2}


@pytest.mark.parametrize("limit", [None, "3MiB"])
def test_a_full_disk(tmp_path, limit):
    code = f"""
import errno
busway.save(numbered(1), path, max_shard_size={limit!r})
before = sorted(os.listdir(path))
for size in (MIB, 70 * MIB):
    state = numbered(2, size=size)
    error = busway.save(state, path, wait=False, max_shard_size={limit!r}).exception()
    assert error.errno == errno.ENOSPC and path in str(error)
    try:
        busway.save(state, path, max_shard_size={limit!r})
    except OSError as error:
        print(error.errno == errno.ENOSPC, step_of(path), sorted(os.listdir(path)) == before)
busway.save(numbered(3, size=MIB // 4), path)
print(step_of(path))
"""
    done = run(code, tmp_path, *after_mounting(f"-t tmpfs -o size=10m none {tmp_path}"))
    assert (done.stdout, done.stderr) == ("True 1 True\nTrue 1 True\n3\n", "")


@pytest.mark.parametrize(
    ("use", "is_shown"),
    [
        ("save()", True),
        ("kept = save()", True),
        ("kept = save(); busway.save(1, path); os._exit(0)", True),
        ("save().exception()", False),
    ],
)
def test_an_error_that_nobody_collects_is_shown_once(tmp_path, use, is_shown):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
state = [numpy.ones(MIB)]
save = lambda: busway.save(state, path, wait=False)
{use}
"""
    shown = run(code, tmp_path).stderr
    assert shown.count("\n") == shown.count("File too large") == is_shown, shown


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("save()", 0),
        ("save(); raise RuntimeError", 1),
        ("import atexit; atexit.register(save)", 0),
        ("from threading import *; t = Thread(target=save, daemon=True); t.start(); t.join()", 0),
    ],
)
def test_an_exit_waits(tmp_path, code, status):
    start = "state = numbered(4, size=8 * MIB)\n"
    start += "save = lambda: busway.save(state, path, wait=False, vram='1GB')\n"
    run(start + code, tmp_path, status=status)
    assert step_of(tmp_path) == 4 and os.listdir(tmp_path) == ["model.safetensors"]


@needs_test_driver
@pytest.mark.parametrize(("available_mib", "pinned_mib"), [(4000, 13 * 32), (150, 3 * 32), (1, 32)])
def test_a_snapshot_that_does_not_fit_streams(tmp_path, available_mib, pinned_mib):
    report = tmp_path / "meminfo"
    report.write_text(
        f"MemTotal: 9000000 kB\nMemAvailable: {available_mib << 10} kB\nMapped: 0 kB\n"
    )
    code = """
from conftest import driver
state = numbered(5, size=65 * MIB)
before = driver("testDriverPinnedBytes")()
for _ in range(2):
    busway.save(state, path, wait=False).result()
    print((driver("testDriverPinnedBytes")() - before) // MIB, end=" ")
    busway.empty_cache()
print(step_of(path))
"""
    done = run(code, tmp_path / "a", *after_mounting(f"--bind {report} /proc/meminfo"))
    *pinned, step = map(int, done.stdout.split())
    assert step == 5 and all(0 < it <= pinned_mib for it in pinned)


@pytest.mark.parametrize("wait", [True, False])
def test_ctrl_c_leaves_the_old_checkpoint_and_no_draft(tmp_path, monkeypatch, wait):
    from busway._checkpoints.arrays import Arrays

    busway.save(numbered(1), tmp_path)
    state = numbered(2, size=8 * MIB) | {"last": busway.pack(numpy.ones(7, "u1"))}
    monkeypatch.setattr(Arrays, "dense", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        busway.save(state, tmp_path, wait=wait)
    assert step_of(tmp_path) == 1 and os.listdir(tmp_path) == ["model.safetensors"]


def test_a_signal_handler_may_save_during_a_save(tmp_path, monkeypatch):
    from busway._checkpoints.arrays import Arrays

    def dense(self, position, real=Arrays.dense):
        busway.save(numbered(3), tmp_path / "handler")
        return real(self, position)

    monkeypatch.setattr(Arrays, "dense", dense)
    state = numbered(2) | {"w5": busway.pack(numpy.full(7, 2, "u1"))}
    busway.save(state, tmp_path / "loop", wait=False).result()
    assert [step_of(tmp_path / name) for name in ("loop", "handler")] == [2, 3]


@needs_test_driver
@pytest.mark.filterwarnings("ignore:busway.save goes on")
@pytest.mark.parametrize("vram", [0, "40MB"])
def test_any_call_to_the_driver_may_fail(tmp_path, vram):
    fail, state = driver("testDriverFail"), numbered(2, size=6 * MIB)
    outcomes = set()
    for skipped in range(200):
        busway.save(numbered(1, size=9), tmp_path)
        fail(b"cu", skipped, 1)
        try:
            busway.save(state, tmp_path, wait=False, vram=vram).result()
            expected = 2
        except busway.CudaError:
            expected = 1
        has_not_failed = fail(b"", 0, 0)
        assert step_of(tmp_path) == expected and os.listdir(tmp_path) == ["model.safetensors"]
        outcomes.add(expected)
        if has_not_failed:
            break
    assert has_not_failed and outcomes == {1, 2}


def test_processes_that_save_to_one_folder_leave_a_whole_checkpoint(tmp_path):
    code = f"""
for step in range(12):
    busway.save(numbered(os.getpid() + step), path, max_shard_size={LIMITS}[step % 6])
"""
    children = [subprocess.Popen(command(code, tmp_path / "new")) for _ in range(2)]
    assert [child.wait() for child in children] == [0, 0]
    assert step_of(tmp_path / "new") - 11 in [child.pid for child in children]


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_a_load_beside_another_process_that_saves(tmp_path, name):
    limits = [None, 50, 70, None, 30] if name == "folder" else [None]
    code = f"""
for step in range(150):
    state = numbered(step, size=20 + step)
    busway.save(state, path, max_shard_size={limits}[step % {len(limits)}])
"""
    busway.save(numbered(0), tmp_path / name)
    steps = []
    with subprocess.Popen(command(code, tmp_path / name)) as child:
        while child.poll() is None:
            steps.append(step_of(tmp_path / name))
    assert child.returncode == 0 and steps == sorted(steps) and len(set(steps)) > 1


def test_a_private_file_beside_a_leftover_index_stays_private(tmp_path):
    index, single = tmp_path / "model.safetensors.index.json", tmp_path / "model.safetensors"
    for limit in (None, 50):
        save_file({"a": numpy.ones(1)}, single)
        single.chmod(0o600)
        index.write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
        busway.save(numbered(1, size=20), tmp_path, max_shard_size=limit)
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_private_checkpoint_stays_private_when_its_shards_change(tmp_path):
    busway.save(numbered(0, size=20), tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    for limit in (50, 70, None):
        busway.save(numbered(1, size=20), tmp_path, max_shard_size=limit)
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_a_save_by_root_leaves_a_checkpoint_with_its_owner(tmp_path, name):
    def files():
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    busway.save(numbered(0, size=20), tmp_path / name)
    try:
        os.chown(*files(), 1234, 5678)
    except OSError:
        pytest.skip("needs the right to give a file to another user")
    for limit in (50, 70, None, None) if name == "folder" else (None,):
        busway.save(numbered(1, size=20), tmp_path / name, max_shard_size=limit)
        assert {(file.stat().st_uid, file.stat().st_gid) for file in files()} == {(1234, 5678)}


def test_a_save_waits_for_each_holder_of_the_folders_lock(tmp_path):
    def put_in_place(lock):
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, tmp_path / ".busway-lock")

    def is_waiting():
        futures.wait([saving], 0.5)
        return not saving.done() and (tmp_path / "model.safetensors").read_bytes() == old

    busway.save(numbered(1, size=20), tmp_path)
    old = (tmp_path / "model.safetensors").read_bytes()
    with open(tmp_path / "first", "w") as first, open(tmp_path / "second", "w") as second:
        put_in_place(first)
        saving = busway.save(numbered(2, size=20), tmp_path, wait=False)
        assert is_waiting()
        # A holder removes the file before it lets go, so the next one may hold a new file by then.
        put_in_place(second)
        first.close()
        assert is_waiting()
    # The second has left its file, as a holder that is killed does.
    saving.result()
    assert step_of(tmp_path) == 2 and os.listdir(tmp_path) == ["model.safetensors"]


def test_a_fork_during_a_save_harms_neither_process(tmp_path):
    code = """
state = numbered(6, size=4 * MIB)
for _ in range(5):
    saving = busway.save(state, path, wait=False)
    if (child := os.fork()) == 0:
        del saving
        busway.save([numpy.ones(MIB)], f"{path}/child", wait=False)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0 and saving.result() is None
"""
    assert "Error" not in run(code, tmp_path).stderr
    assert step_of(tmp_path) == 6 and busway.load(tmp_path / "child")[0].all()
