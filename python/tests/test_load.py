"""`load`, against the safetensors package."""

import json

import busway
import numpy
import pytest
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


def test_a_missing_or_damaged_shard_is_named_in_the_error(folder):
    shard = folder / "part 1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match="part 1.*Fetch it again"):
        busway.load(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="part 1"):
        busway.load(folder)
