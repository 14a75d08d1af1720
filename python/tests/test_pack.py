"""`pack`."""

import busway
import ml_dtypes
import numpy
import pytest
from conftest import driver, fetched, needs_gpu, needs_test_driver, run_python

RANDOM = numpy.random.default_rng(3)
WEIGHTS = RANDOM.normal(0, 0.02, (700, 300)).astype("float32")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "complex64", "bool"])
def test_every_bit_arrives_and_can_be_unpacked_on_the_host(framework, dtype):
    array = (WEIGHTS * 1000).clip(0).astype(dtype)
    if array.dtype.kind == "f":
        array.view("uint8")[5] = 0xFF
    packed = busway.pack(array[:, ::-2])
    expected = array[:, ::-2].tobytes()
    array[:] = 0
    assert (packed.shape, packed.dtype, packed.nbytes) == ((700, 150), dtype, len(expected))
    assert packed.packed_nbytes < packed.nbytes and busway.to_host(packed).tobytes() == expected
    for _ in range(2):
        assert fetched(busway.to_device(packed, framework=framework)).tobytes() == expected


def test_packed_and_plain_arrays_mix_in_trees_and_batches(framework):
    empty = numpy.zeros((0, 3), "int8")
    tree = busway.pack({"w": WEIGHTS, "name": "x", "rest": [empty, numpy.ones((), "f4")]})
    tree["plain"] = WEIGHTS.T
    batches = busway.prefetch([tree] * 3, framework=framework)
    for sent in [busway.to_device(tree, framework=framework), *batches]:
        assert (fetched(sent["w"]) == fetched(sent["plain"]).T).all() and sent["name"] == "x"
        assert fetched(sent["rest"][0]).shape == (0, 3) and fetched(sent["rest"][1]) == 1


def test_it_narrows_first_and_takes_arrays_from_the_gpu():
    packed = busway.pack(busway.to_device(WEIGHTS), dtype="bfloat16")
    assert packed.nbytes / packed.packed_nbytes > 1.45 and "bfloat16" in repr(packed)
    assert (busway.to_host(packed) == WEIGHTS.astype(ml_dtypes.bfloat16)).all()


@needs_gpu
def test_an_array_comes_back_as_its_own_frameworks():
    import jax
    import torch

    tensor = torch.nn.Parameter(torch.from_numpy(WEIGHTS).T)
    sent = busway.to_device(busway.pack(tensor))
    assert sent.stride() == tensor.stride() and torch.equal(sent.cpu(), tensor)
    assert isinstance(busway.to_device(busway.pack(jax.device_put(WEIGHTS))), jax.Array)


def test_mistakes_are_named_in_the_error():
    with pytest.raises(TypeError, match=r"Give dtype= to busway\.pack"):
        busway.to_device(busway.pack(WEIGHTS), dtype="float16")
    with pytest.raises(OverflowError):
        busway.pack(numpy.arange(1000), dtype="int8")
    for no_array in ("text", [1, 2], numpy.array(["a"])):
        with pytest.raises(TypeError, match=r"numpy\.asarray"):
            busway.pack(no_array)


@needs_test_driver
def test_its_pinned_memory_is_freed_with_it():
    pinned = driver("testDriverPinnedBytes")
    before, packed = pinned(), busway.pack(WEIGHTS)
    assert pinned() - before == packed.packed_nbytes
    del packed
    assert pinned() == before


def test_a_forked_child_gets_an_error_and_survives():
    code = """
import os
packed = busway.pack(numpy.arange(1 << 20))
if os.fork() == 0:
    try:
        busway.to_host(packed)
    except busway.CudaError:
        del packed
        os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), busway.to_host(packed)[-1])
"""
    assert run_python(code).split() == ["7", str((1 << 20) - 1)]
