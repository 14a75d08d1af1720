"""`load`, against the safetensors package."""

import itertools
import json
import os
import time
from unittest.mock import Mock

import busway
import numpy
import pytest
from busway._checkpoints.progress import Progress
from conftest import fetched
from safetensors.numpy import save_file

RANDOM = numpy.random.default_rng(2)
TENSORS = {
    "wide": RANDOM.random((1500, 1001), numpy.float32),
    "odd": RANDOM.integers(0, 255, 7, numpy.uint8),
    "mask": RANDOM.random((3, 5)) > 0.5,
    "empty": numpy.zeros((0, 4), numpy.float16),
    "scalar": numpy.array(3, numpy.int32),
    **{f"größe.{index}": RANDOM.random(100, numpy.float32) for index in range(20)},
}


@pytest.fixture
def folder(tmp_path):
    homes = {name: f"part {index % 3}.safetensors" for index, name in enumerate(TENSORS)}
    for home in set(homes.values()):
        save_file({name: TENSORS[name] for name in homes if homes[name] == home}, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tmp_path


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_shards_give_every_tensor(folder, framework, dtype):
    loaded = busway.load(folder, dtype=dtype, framework=framework)
    assert loaded.keys() == TENSORS.keys()
    for name, stored in TENSORS.items():
        expected = stored.astype(dtype) if dtype and stored.dtype.kind == "f" else stored
        numpy.testing.assert_array_equal(fetched(loaded[name]), expected, strict=True)


def test_one_file_or_an_index_may_be_named(folder):
    assert "wide" in busway.load(str(folder / "part 0.safetensors"), framework="busway")
    assert len(busway.load(folder / "model.safetensors.index.json", framework="busway")) == 25


@pytest.mark.parametrize("written", [1, 3])
def test_one_file_beside_an_index_is_read_only_if_the_shards_are_gone(folder, written):
    save_file({"new": TENSORS["odd"]}, folder / "model.safetensors")
    os.utime(folder / "model.safetensors.index.json", (2, 2))
    os.utime(folder / "model.safetensors", (written, written))
    for shard in sorted(folder.glob("part *")):
        with pytest.raises(ValueError, match='two checkpoints. Name "model.safetensors" or'):
            busway.load(folder, framework="busway")
        shard.unlink()
    assert list(busway.load(folder, framework="busway")) == ["new"]


def many_tensors(path):
    """Enough for the first to be read while the rest are allocated, and not in the file's order."""
    state = {f"{at * 7919 % 1009}": numpy.full(at % 64 + 1, at, "int32") for at in range(1000)}
    busway.save(state, path)
    return state


def test_many_tensors_keep_their_names(tmp_path, framework):
    state = many_tensors(tmp_path)
    loaded = busway.load(tmp_path, framework=framework)
    assert list(loaded) == list(state)
    assert all(numpy.array_equal(fetched(loaded[name]), state[name]) for name in state)


def test_the_first_of_many_tensors_count_as_progress_and_can_be_interrupted(tmp_path, monkeypatch):
    # No other test leaves this value in GPU memory.
    marker, counted, allocated = 0x5EED1234, [], []
    state = {str(at): numpy.full(3, marker, "int32") for at in range(1000)}
    busway.save(state, tmp_path)
    adapter = type(busway._frameworks.named("busway"))
    empty = adapter.empty

    def once_the_first_has_arrived(*given):
        deadline = time.monotonic() + 60
        while allocated and fetched(allocated[0])[0] != marker:
            assert time.monotonic() < deadline, "nothing was read while the rest were allocated"
        arrays, addresses = empty(*given)
        allocated.extend(arrays)
        return arrays, addresses

    monkeypatch.setattr(adapter, "empty", once_the_first_has_arrived)
    monkeypatch.setattr(Progress, "advance", lambda _, nbytes: counted.append(nbytes))
    busway.load(tmp_path, framework="busway")
    assert 0 < counted[0] < sum(counted) == sum(array.nbytes for array in state.values())
    monkeypatch.setattr(Progress, "advance", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        busway.load(tmp_path, framework="busway")


@pytest.mark.parametrize("failing", [0, 1, 3])
def test_a_full_gpu_in_any_part_of_many_tensors_is_raised(tmp_path, monkeypatch, failing):
    state, adapter = many_tensors(tmp_path), type(busway._frameworks.named("busway"))
    empty, calls = adapter.empty, itertools.count()

    def limited(*given):
        if next(calls) == failing:
            raise MemoryError("full")
        return empty(*given)

    monkeypatch.setattr(adapter, "empty", limited)
    with pytest.raises(MemoryError, match="full"):
        busway.load(tmp_path, framework="busway")
    numpy.testing.assert_array_equal(
        fetched(busway.load(tmp_path, framework="busway")["0"]), state["0"]
    )


def test_a_missing_or_damaged_shard_is_named_in_the_error(folder):
    shard = folder / "part 1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match="part 1.*Fetch it again"):
        busway.load(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="part 1"):
        busway.load(folder)


def read_bytes():
    with open("/proc/self/io") as counters:
        return int(dict(line.split(":") for line in counters)["read_bytes"])


@pytest.mark.parametrize(("device", "dtype"), [(None, None), (None, "float16"), ("cpu", None)])
def test_a_cold_file_is_read_past_the_page_cache(tmp_path, framework, device, dtype):
    tensors = TENSORS | {"long": RANDOM.random(9_000_001, numpy.float32)}
    save_file(tensors, tmp_path / "a.safetensors")
    with open(tmp_path / "a.safetensors") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    counts = [read_bytes()]
    for _ in range(2):
        loaded = busway.load(tmp_path, device, dtype=dtype, framework=framework)
        counts.append(read_bytes())
        for name, stored in tensors.items():
            expected = stored.astype(dtype) if dtype and stored.dtype.kind == "f" else stored
            found = numpy.asarray(loaded[name]) if device else fetched(loaded[name])
            assert found.dtype == expected.dtype and numpy.array_equal(found, expected)
    if counts[1] == counts[0]:
        pytest.skip("this file system does not count reads from a disk")
    assert counts[2] - counts[1] > 40e6


def test_into_fills_arrays_in_place_and_returns_the_rest(folder):
    wide = busway.to_device(numpy.zeros((1001, 1500), "float16").T)
    into = {"wide": wide, "odd": numpy.zeros(14, "int64")[::2], "mask": numpy.zeros((3, 5), bool)}
    loaded = busway.load(folder, into=into, framework="busway")
    assert loaded.keys() == TENSORS.keys() and all(loaded[name] is into[name] for name in into)
    for name, array in into.items():
        numpy.testing.assert_array_equal(fetched(array), TENSORS[name].astype(array.dtype))


def test_into_is_checked_before_anything_changes(folder):
    first = numpy.zeros(7, "uint8")
    for other, error, message in [
        ({"wide": numpy.zeros(3)}, ValueError, r"into\['wide'\] has the shape \(3,\)"),
        ({"gone": numpy.zeros(3)}, ValueError, "the checkpoint lacks 'gone'"),
        ({"mask": numpy.broadcast_to(True, (3, 5))}, TypeError, "cannot be changed in place"),
        ({"mask": print}, TypeError, "cannot be filled"),
    ]:
        with pytest.raises(error, match=message):
            busway.load(folder, into={"odd": first} | other, framework="busway")
    assert not first.any()
