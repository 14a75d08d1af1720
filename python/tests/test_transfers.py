"""`to_device` and `to_host`, from NumPy."""

import array
import collections
import dataclasses
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import busway
import ml_dtypes
import numpy
import pytest
from conftest import device_bytes, driver, fetched, needs_test_driver, run_python

RANDOM = numpy.random.default_rng(1)
CUBE = RANDOM.random((70, 90, 110), numpy.float32)
PLAIN = "bool int8 int16 int32 uint8 uint16 uint32 float16 float32 complex64".split()
WIDE = "int64 uint64 float64 complex128".split()
SMALL_FLOATS = "bfloat16 float8_e4m3fn float8_e5m2".split()


def same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [0, 1, 1000, 300_001, 5_000_003])
def test_any_size_is_uploaded_and_downloaded(framework, size):
    sent = RANDOM.random(size, numpy.float32)
    on_gpu = busway.to_device(sent, framework=framework)
    same(fetched(on_gpu), sent)
    same(numpy.asarray(busway.to_host(on_gpu)), sent)


def test_every_dtype_keeps_its_bytes(framework):
    for name in PLAIN + SMALL_FLOATS + (WIDE if framework != "jax" else []):
        if framework == "cupy" and name.startswith("float8"):
            continue
        sent = (CUBE[0] * 100).astype(getattr(ml_dtypes, name, name))
        on_gpu = busway.to_device(sent, framework=framework)
        assert str(on_gpu.dtype).endswith(name)
        back = busway.to_host(on_gpu)
        same(busway.to_host(busway.to_device(back, framework="busway")), sent)


@pytest.mark.parametrize(
    "view",
    [
        CUBE.T,
        CUBE.transpose(1, 2, 0),
        CUBE[::-1, 3:, ::2],
        CUBE[:, 5, :3],
        CUBE[1, 2, 3, ...],
        CUBE[:, :0],
        CUBE[:, None, 1:2].T,
        numpy.broadcast_to(CUBE[0, :, :1], (400, 90, 20)),
        CUBE.astype(">f4"),
        numpy.frombuffer(CUBE.tobytes()[:3000], "u1,i2")["f1"],
    ],
)
def test_a_strided_array_keeps_its_values(framework, view):
    on_gpu = busway.to_device(view, framework=framework)
    expected = view.astype(view.dtype.newbyteorder("="))
    same(fetched(on_gpu), expected)
    same(numpy.asarray(busway.to_host(on_gpu)), expected)


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    name: str


def test_nesting_and_other_values_are_kept(framework):
    Pair = collections.namedtuple("Pair", "left right")
    small = [RANDOM.random(size, numpy.float32) for size in range(600)]
    names = numpy.array(["a", "b"])
    sent = {
        "many": small,
        "pair": Pair(CUBE, (None, 3, b"raw", names)),
        "sample": Sample(small[5], "cat"),
        "user": collections.UserDict(ids=small[7]),
        "default": collections.defaultdict(list, a=[]),
    }
    on_gpu = busway.to_device(sent, framework=framework)
    assert sent["user"]["ids"] is small[7] and sent["sample"].image is small[5]
    for tree, read in ((on_gpu, fetched), (busway.to_host(on_gpu), numpy.asarray)):
        assert [type(branch) for branch in tree.values()] == list(map(type, sent.values()))
        assert tree["pair"].right[:3] == (None, 3, b"raw") and tree["pair"].right[3] is names
        assert tree["sample"].name == "cat" and tree["default"]["b"] == []
        found = [*tree["many"], tree["pair"].left, tree["sample"].image, tree["user"]["ids"]]
        for one, expected in zip(found, [*small, CUBE, small[5], small[7]], strict=True):
            assert one is not expected
            same(read(one), expected)


def test_odd_containers_are_rebuilt_and_their_originals_left_alone():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Point(tuple):
        def __new__(cls, x, y):
            return super().__new__(cls, (x, y))

    store, fixed = {"x": CUBE}, Point(1, 2)
    sent = [Attributes(x=CUBE), types.SimpleNamespace(x=CUBE), Point(CUBE, 2)]
    attributes, space, point, chain, kept = busway.to_device(
        [*sent, collections.ChainMap(store), fixed]
    )
    for moved in (attributes.x, attributes["x"], space.x, point[0], chain["x"]):
        assert isinstance(moved, busway.DeviceArray)
    assert sent[0].x is sent[1].x is store["x"] is CUBE and type(point) is Point and kept is fixed


def test_the_source_may_change_at_once(framework):
    for count in (1, 50):
        sent = [numpy.ones(5000, numpy.int32) for _ in range(count)]
        on_gpu = busway.to_device(sent, framework=framework)
        for one in sent:
            one[:] = 0
        assert all(fetched(one).all() for one in on_gpu)


def test_buffers_are_arrays():
    same(fetched(busway.to_device(b"ab")), numpy.array([97, 98], numpy.uint8))
    same(fetched(busway.to_device([array.array("h", [1, -2])])[0]), numpy.array([1, -2], "i2"))
    same(fetched(busway.to_device(numpy.float32(2))), numpy.array(2, "f4"))


def test_any_dlpack_producer_is_an_array():
    class Foreign:
        def __init__(self, inner):
            self.__dlpack__, self.inner = inner.__dlpack__, inner

        def __dlpack_device__(self):
            return self.inner.__dlpack_device__()

    on_gpu = busway.to_device(Foreign(CUBE[::2]))
    same(busway.to_host(Foreign(on_gpu)), CUBE[::2])
    assert busway.to_device(on_gpu) is on_gpu


def test_jax_arrays_on_the_host_are_arrays():
    import jax

    on_host = jax.device_put(CUBE, jax.devices("cpu")[0])
    same(fetched(busway.to_device(on_host, framework="busway")), CUBE)


def test_dtype_narrows_its_own_kind_and_never_widens(framework):
    sent = [CUBE[:, ::2], numpy.arange(9), numpy.ones(3, numpy.uint8), numpy.ones(3, bool)]
    expected = [sent[0].astype(numpy.float16), sent[1].astype(numpy.int16), *sent[2:]]
    narrow = busway.to_device(sent, dtype=[" FP16", numpy.int16], framework=framework)
    wide = busway.to_device(sent, dtype="int32", framework=framework)
    fetched_narrow = busway.to_host(wide, dtype=("float16", "int16"))
    for up, down, one in zip(narrow, fetched_narrow, expected, strict=True):
        same(fetched(up), one)
        same(numpy.asarray(down), one)
    with pytest.raises(OverflowError, match="int8"):
        busway.to_device(numpy.arange(200), dtype="int8", framework=framework)
    with pytest.raises(OverflowError, match="uint8"):
        busway.to_host(
            busway.to_device(-sent[1], dtype="int32", framework=framework), dtype="uint8"
        )


def test_bfloat16_rounds_as_ml_dtypes_does():
    edges = numpy.array([0, -0.0, numpy.inf, 3.4e38, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8], "f4")
    for sent in (CUBE, edges):
        narrow = busway.to_device(sent, dtype=ml_dtypes.bfloat16)
        same(busway.to_host(narrow), sent.astype(ml_dtypes.bfloat16))


def test_out_is_filled(framework):
    on_gpu = busway.to_device({"a": CUBE, "b": [CUBE[0], "name"]}, framework=framework)
    out = {"b": [numpy.zeros_like(CUBE[0], order="F"), None], "a": numpy.zeros_like(CUBE)}
    result = busway.to_host(on_gpu, out=out)
    assert result["a"] is out["a"] and result["b"][1] == "name"
    same(out["a"], CUBE)
    same(out["b"][0], CUBE[0])
    read_only = numpy.broadcast_to(numpy.zeros_like(CUBE), CUBE.shape)
    gapped = numpy.zeros((70, 90, 220), "f4")[..., ::2]
    for wrong in (CUBE[1:].copy(), CUBE.astype("f8"), read_only, gapped, [CUBE], on_gpu["a"], 3):
        with pytest.raises(ValueError, match="out="):
            busway.to_host(on_gpu["a"], out=wrong)


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        (3, {}, TypeError, "no array"),
        (numpy.array(["a"]), {}, TypeError, "not supported on a GPU"),
        ([numpy.zeros(2, "i1,i2")], {}, TypeError, "not supported on a GPU"),
        ([1.0, 2.0], {}, TypeError, "only float"),
        (numpy.ma.masked_array([1]), {}, TypeError, "mask"),
        (CUBE, {"device": 99}, ValueError, "no GPU 99"),
        (CUBE, {"device": -1}, ValueError, "no CUDA GPU"),
        (CUBE, {"device": "cpu"}, ValueError, "no CUDA GPU"),
        (CUBE, {"framework": "tf"}, ValueError, "unknown"),
        (CUBE, {"dtype": "float"}, TypeError, "float32"),
        (CUBE, {"dtype": "float64"}, TypeError, "float32 into float64"),
        (CUBE, {"dtype": "int8"}, TypeError, "float32 into int8"),
        (CUBE, {"dtype": "float8_e5m2"}, TypeError, "your framework"),
        (CUBE, {"dtype": ["float16", "bfloat16"]}, ValueError, "not both"),
    ],
)
def test_bad_input_is_named_in_the_error(data, options, error, cause):
    with pytest.raises(error, match=cause):
        busway.to_device(data, **options)


def test_data_that_holds_itself_is_refused():
    loop = [CUBE]
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        busway.to_device(loop)


def test_threads_share_a_gpu(framework):
    def trips(seed):
        sent = [numpy.full(size, seed, numpy.int32) for size in (10, 10, 10, 10, 600_000)]
        for _ in range(10):
            back = busway.to_host(busway.to_device(sent, framework=framework))
            assert all((numpy.asarray(one) == seed).all() for one in back)

    list(ThreadPoolExecutor(6).map(trips, range(6)))


@needs_test_driver
def test_each_array_goes_to_and_comes_from_its_own_gpu():
    both = [busway.to_device(CUBE, device) for device in ("cuda", " CUDA:1", numpy.int64(1))]
    assert [one.device for one in both] == [0, 1, 1]
    for one in busway.to_host(both):
        same(one, CUBE)
    with pytest.raises(ValueError, match="to GPU 0"):
        busway.to_device(both[1], 0)


@needs_test_driver
def test_the_gil_is_released_during_a_copy():
    hold = driver("testDriverHoldDmas")
    hold(True)
    copy = threading.Thread(target=busway.to_device, args=[CUBE])
    copy.start()
    driver("testDriverWaitForHeldDmas")(1)
    time.sleep(0.01)
    assert copy.is_alive()
    hold(False)
    copy.join()


@needs_test_driver
def test_memory_lives_while_it_is_borrowed_and_no_longer():
    before = device_bytes()
    capsule = busway.to_device(CUBE).__dlpack__(max_version=(1, 0))
    assert device_bytes() == before + CUBE.nbytes
    del capsule
    with pytest.raises(OverflowError):
        busway.to_device([CUBE, numpy.arange(10**6)], dtype="int8")
    assert device_bytes() == before


@needs_test_driver
def test_running_out_of_memory_leaks_nothing():
    code = """
third = numpy.ones(3_000_000, "u1")
for _ in range(3):
    try:
        busway.to_device([third] * 4)
    except busway.OutOfMemoryError as error:
        print(error)
print(len(busway.to_device([third] * 3)))
"""
    printed = run_python(code, TEST_DRIVER_DEVICE_LIMIT="10000000")
    assert printed.count("out of memory") == 3 and printed.endswith("3\n")


@needs_test_driver
def test_a_gpu_that_needs_no_staging_gets_the_same_values():
    code = """
sent = [numpy.arange(3_000_000)[::2], numpy.arange(5)] * 3
back = busway.to_host(busway.to_device(sent, dtype="int32"), dtype="uint32")
print(all((one == other).all() for one, other in zip(sent, back)))
"""
    assert run_python(code, TEST_DRIVER_INTEGRATED="1") == "True\n"


def test_no_gpu_and_a_forked_child_are_named_in_the_error():
    attempt = """
try:
    busway.to_device(numpy.ones(3))
except busway.CudaError as error:
    print(error, flush=True)
"""
    assert "sees no GPU" in run_python(attempt, TEST_DRIVER_GPUS="0", CUDA_VISIBLE_DEVICES="")
    fork = (
        "import os\nkept = busway.to_device(b'a')\nif os.fork(): os._exit(os.wait()[1])\ndel kept"
    )
    assert "forked process" in run_python(f"{fork}{attempt}os._exit(0)")
