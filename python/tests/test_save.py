"""`save`: what it takes, what it writes, and what `load` gives back."""

import dataclasses
import datetime
import enum
import json
import os
import pathlib
import random
import sys
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from concurrent.futures import Future
from types import SimpleNamespace

import busway
import numpy
import pytest
from busway._checkpoints import progress
from checkpoint_states import MIB, assert_same, noise, numbered, step_of
from conftest import device_bytes, driver, fetched, needs_test_driver, run_python
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

Moments = namedtuple("Moments", "count mean")
Phase = enum.Enum("Phase", "WARM_UP DECAY")


@dataclasses.dataclass(frozen=True)
class Progress:
    step: int
    best: object


class Token(str):
    def __str__(self):
        return "***"


class Steps(int):
    pass


class Rate(float):
    def __new__(cls, value, unit):
        rate = super().__new__(cls, value)
        rate.unit = unit
        return rate


class Label(str):
    __slots__ = ("language", "unset")


class Table(dict):
    __slots__ = ("__title", "rows")


@dataclasses.dataclass(init=False)
class Frequency(float):
    unit: str = "Hz"


def plain_values():
    return {
        "numbers": [0, -(2**80), 1.0, 0.1, -0.0, float("inf"), float("nan"), True, None, 1 - 2j],
        "text": ["", "größe \U0001f600", "\ud800\0", b"\xff\0", bytearray(b"a")],
        "keys": {0: "int", "0": "str", (1, 2): "tuple", None: {}, 1.5: (), "array": [[]]},
        "sets": [{1, 2}, frozenset({"a"}), range(1, 9, 2), deque([1], 5)],
        "classes": [Counter({30: 1}), defaultdict(list, a=[1]), Phase.DECAY, pathlib.Path("a/b")],
        "subclasses": {Token("key"): [Token("text"), Steps(3), Rate(float("inf"), "Hz")]},
        "time": [datetime.datetime(2020, 1, 2, 3, 4), datetime.date(2020, 1, 2)],
        "numpy": [numpy.float32(0.1), numpy.float64(2), numpy.bool_(1), numpy.dtype("int16")],
        "labels": [numpy.array([["cat", "ox"]]), numpy.str_(""), numpy.datetime64("2020-01-02")],
        "random": [random.Random(1).getstate(), numpy.random.RandomState(1).get_state()],
    }


def nested(framework):
    def array(*shape, dtype="float32"):
        values = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        return busway.to_device(values, framework=framework)

    return {
        "model": OrderedDict(w=array(3, 5), odd=array(7, dtype="uint8"), empty=array(0, 4)),
        "optimizer": {"state": {0: {"step": numpy.array(3.0), "mean": array(2, dtype="float16")}}},
        "objects": [Moments(array(), (array(1), 2)), Progress(7, array(2)), SimpleNamespace(a=1)],
        "same names": {"a.b": array(1), "a": {"b": array(2)}, 1: array(3), "1": array(4)},
        "__metadata__": array(5, dtype="bool"),
        **plain_values(),
    }


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"max_shard_size": 40}], ids=str)
def test_load_gives_back_what_was_saved(tmp_path, framework, options):
    state = nested(framework)
    result = busway.save(state, tmp_path / "new" / "state", **options)
    assert isinstance(result, Future) if "wait" in options else result is None
    assert_same(busway.load(tmp_path / "new" / "state"), state)


def test_a_subclass_of_a_scalar_keeps_its_value(tmp_path, monkeypatch):
    path = tmp_path / "a.safetensors"
    busway.save([Rate(0.5, "Hz"), Rate(2.5, len), Token("text")], path)
    monkeypatch.delitem(globals(), "Token")
    kept, *plain = busway.load(path)
    assert (kept, kept.unit) == (0.5, "Hz")
    assert_same(plain, [2.5, "text"])


def test_slots_and_fields_are_kept_beside_the_value(tmp_path):
    label, table, frequency = Label("cat"), Table(a=1), Frequency(2.5)
    label.language, frequency.unit = "en", "kHz"
    table._Table__title, table.rows = "t", numpy.ones(2)
    busway.save([label, table, frequency], tmp_path)
    found = busway.load(tmp_path)
    assert_same(found, [label, table, frequency])
    assert (found[0].language, hasattr(found[0], "unset")) == ("en", False)
    assert (found[1]._Table__title, found[1].rows.tolist(), float(found[2])) == ("t", [1, 1], 2.5)


class Frozen(Table):
    def __hash__(self):
        return 1

    def __reduce__(self):
        return Frozen, (dict(self),)


def test_slots_that_hold_objects_or_that_pickle_would_not_copy_are_left_out(tmp_path):
    cyclic, frozen, label = Table(a=1), Frozen(a=1), Label("cat")
    cyclic.rows, frozen.rows, label.language = cyclic, 2, len
    busway.save([cyclic, frozen, label], tmp_path)
    found = busway.load(tmp_path)
    assert_same(found, [{"a": 1}, frozen, "cat"])
    assert not any(hasattr(it, "rows") for it in found)


class CachedHash(Frozen):
    def __hash__(self):
        return self.rows


class HashableMapping(UserDict):
    def __hash__(self):
        return 1


@pytest.mark.parametrize("kind", [CachedHash, HashableMapping])
def test_a_key_that_would_come_back_unhashable_is_refused(tmp_path, kind):
    key, usable = kind(a=1), Frozen(a=1)
    key.rows = usable.rows = 1
    busway.save({usable: 1}, tmp_path)
    for value in ({key: 1}, {(1, key): 1}, {key}):
        with pytest.raises(TypeError, match=r"state\['x'\] has a key.*unhashable"):
            busway.save({"x": value}, tmp_path)
    assert busway.load(tmp_path) == {usable: 1}


def test_a_key_of_a_subclass_or_an_enum_names_its_tensor(tmp_path):
    part = enum.Enum("Part", {"BIAS": "bias"}).BIAS
    busway.save({Token("net"): {Steps(7): numpy.ones(1), part: numpy.ones(1)}}, tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == {"net.7", "net.bias"}


def test_a_path_that_would_come_back_as_another_is_refused(tmp_path):
    class Url(pathlib.PurePosixPath):
        def __str__(self):
            return "s3://bucket/data"

    with pytest.raises(TypeError, match=r"state\['data'\] is a Url.*str\(\)"):
        busway.save({"data": Url()}, tmp_path / "a.safetensors")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("state", [{}, None, 3, numpy.arange(3), [numpy.zeros(0)] * 2], ids=repr)
def test_the_state_need_not_be_a_dict_of_arrays(tmp_path, state):
    busway.save(state, tmp_path / "a.safetensors")
    assert_same(busway.load(tmp_path / "a.safetensors"), state)


def test_the_file_is_ordinary_safetensors_with_tied_arrays_once(tmp_path, framework):
    weight, bias = numpy.arange(12, dtype="f4").reshape(3, 4), numpy.arange(3, dtype="i1")
    tied, path = busway.to_device(weight, framework=framework), tmp_path / "a.safetensors"
    state = {"bias": bias, "layers": [{"weight": tied}], "head": tied, "step": 5}
    busway.save(state, path, metadata={"note": "größe"})
    assert_same(dict(sorted(load_file(path).items())), {"bias": bias, "layers.0.weight": weight})
    with safe_open(path, "numpy") as file:
        assert (file.metadata()["note"], file.metadata()["format"]) == ("größe", "pt")
    loaded = busway.load(path)
    assert loaded["head"] is loaded["layers"][0]["weight"]
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_strided_packed_and_unusual_arrays(tmp_path, framework):
    import ml_dtypes

    whole = numpy.arange(60, dtype="f4").reshape(3, 4, 5)
    on_host = [whole[::-1, ::2], whole.T, numpy.broadcast_to(whole[0, 0], (2, 5))]
    on_host += [whole.astype(it) for it in ("c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3)]
    others = [busway.to_device([whole.T, whole.T + 1], framework=framework), busway.pack(whole)]
    busway.save([on_host, others, whole.astype(">f4")], tmp_path / "a.safetensors")
    found, (turned, packed), swapped = busway.load(tmp_path / "a.safetensors")
    assert_same(found, on_host)
    assert_same([*map(fetched, turned), packed, swapped], [whole.T, whole.T + 1, whole, whole])
    with safe_open(tmp_path / "a.safetensors", "numpy") as file:
        assert file.get_tensor("0.3").tobytes() == on_host[3].tobytes()


def test_jax_arrays_and_keys_stay_jax(tmp_path):
    jax = pytest.importorskip("jax")
    state = {"w": jax.numpy.arange(6, dtype="bfloat16"), "key": jax.random.key(3)}
    busway.save(state, tmp_path / "a.safetensors")
    loaded = busway.load(tmp_path / "a.safetensors")
    assert_same(loaded["w"], state["w"])
    assert jax.random.uniform(loaded["key"]) == jax.random.uniform(state["key"])


@pytest.mark.parametrize("vram", [0, 70 * MIB, "1GB"])
@pytest.mark.parametrize("max_shard_size", [None, "45MB"])
def test_large_and_small_arrays_across_chunks(tmp_path, framework, vram, max_shard_size):
    sizes = [50 * MIB + 64, *range(1000, 3000, 37), 3 * MIB, *[MIB - 64] * 40, 20 * MIB + 1]
    source = noise(max(sizes) + len(sizes))
    values = {str(at): source[at : at + size] for at, size in enumerate(sizes)}
    state = busway.to_device(values, framework=framework) | {"host": noise(5 * MIB + 2, 1)}
    saving = busway.save(state, tmp_path, wait=False, vram=vram, max_shard_size=max_shard_size)
    assert saving.result() is None and not saving.cancel()
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) == (3 if max_shard_size else 1)
    stored = {name: array for file in files for name, array in load_file(file).items()}
    assert_same({name: stored[name] for name in state}, values | {"host": state["host"]})
    # The files were written past the page cache, so this reads them from the disk.
    for file in files:
        with open(file) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(busway.load(tmp_path), state)


@pytest.mark.parametrize("vram", [0, "1GB"])
def test_the_state_may_change_as_soon_as_it_returns(tmp_path, framework, vram):
    if framework == "jax":
        pytest.skip("its arrays cannot change")
    busway.save(numbered(2, size=12 * MIB), tmp_path / "other.safetensors")
    state = numbered(1, framework, size=12 * MIB) | {"host": numpy.ones(9), "list": [1]}
    saving = busway.save(state, tmp_path / "a.safetensors", wait=False, vram=vram)
    state.pop("host")[:] = 2
    state.pop("list").append(2)
    busway.load(tmp_path / "other.safetensors", into=state)
    assert fetched(state["w5"]).min() == 2
    saving.result()
    loaded = busway.load(tmp_path / "a.safetensors", "cpu", framework="busway")
    assert loaded.pop("list") == [1] and loaded.pop("step") == 1
    assert all((array == 1).all() for array in loaded.values())


@needs_test_driver
def test_vram_is_used_and_given_back_and_host_memory_is_kept(tmp_path):
    pinned, state = driver("testDriverPinnedBytes"), numbered(1, size=16 * MIB)
    busway.empty_cache()
    pinned_before, device_before = pinned(), device_bytes()
    for vram in ("1GB", 0, 0):
        # With vram=, no D2H copy is made before the call returns. So this one fails the writer.
        driver("testDriverFail")(b"cuMemcpyDtoH", 0, int(bool(vram)))
        error = busway.save(state, tmp_path, wait=False, vram=vram).exception()
        assert isinstance(error, busway.CudaError) if vram else error is None
        assert device_bytes() == device_before
    assert pinned() - pinned_before == 128 * MIB
    busway.empty_cache()
    assert pinned() == pinned_before


@needs_test_driver
def test_two_gpus_no_pinning_and_no_spare_vram(tmp_path):
    code = f"""
import warnings
warnings.simplefilter("ignore")
state = [busway.to_device(numpy.full(35 << 20, gpu + 1, "u1"), gpu) for gpu in (0, 1, 0)]
busway.save(state, {str(tmp_path)!r}, wait=False, vram="1GB").result()
print([int(it[0]) for it in busway.load({str(tmp_path)!r}, "cpu") if it.min() == it.max()])
"""
    for limit in ({}, {"TEST_DRIVER_PIN_LIMIT": "0"}, {"TEST_DRIVER_DEVICE_LIMIT": "120000000"}):
        assert run_python(code, **limit) == "[1, 2, 1]\n"


def test_saves_arrive_in_order_and_load_waits_for_them(tmp_path):
    saves = [busway.save(numbered(step), tmp_path, wait=False) for step in range(5)]
    assert all(saving.done() for saving in saves[:-1])
    assert step_of(tmp_path) == 4


def test_a_folder_keeps_its_other_files_and_no_old_shards(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    busway.save({"other": numpy.ones(1)}, tmp_path / "optimizer.safetensors")
    for step, (limit, count) in enumerate([("2.5MiB", 3), (4 * MIB, 2), ("1GB", 1), (1, 6)]):
        busway.save(numbered(step), tmp_path, max_shard_size=limit)
        names = set(os.listdir(tmp_path)) - {"config.json", "optimizer.safetensors"}
        expected = {"model.safetensors"}
        if count > 1:
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            expected = {"model.safetensors.index.json", *index["weight_map"].values()}
            assert len(expected) == count + 1 and index["metadata"]["total_size"] == 6 * MIB + 15
        assert names == expected and step_of(tmp_path) == step
        if step == 0:
            shard = busway.load(tmp_path / "model-00001-of-00003.safetensors", framework="busway")
            assert set(shard) == {"w0", "w1"}
    assert len(os.listdir(tmp_path)) == 9


def test_a_new_folder_may_be_made_while_the_save_runs(tmp_path):
    saving = busway.save(
        numbered(1, size=8 * MIB), tmp_path / "a", wait=False, max_shard_size="20MB"
    )
    (tmp_path / "a").mkdir(exist_ok=True)
    (tmp_path / "a" / "config.json").write_text("{}")
    saving.result()
    assert step_of(tmp_path / "a") == 1 and len(os.listdir(tmp_path / "a")) == 5
    assert os.listdir(tmp_path) == ["a"]


def test_a_link_stays_a_link_and_a_file_keeps_its_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    busway.save(numbered(1), "größe 1.safetensors")
    os.chmod("größe 1.safetensors", 0o600)
    os.symlink("größe 1.safetensors", "latest")
    saving = busway.save(numbered(2), "latest", wait=False)
    monkeypatch.chdir("/")
    saving.result()
    assert (tmp_path / "latest").is_symlink() and step_of(tmp_path / "größe 1.safetensors") == 2
    assert (tmp_path / "latest").stat().st_mode & 0o777 == 0o600


def test_where_arrays_go(tmp_path):
    def places(state, *arguments, **options):
        busway.save(state, tmp_path)
        loaded = busway.load(tmp_path, *arguments, **options)
        return [(type(array).__name__, str(array.dtype)) for array in loaded]

    host = numpy.ones(2, "f4")
    both, narrow = [busway.to_device(host), host], {"dtype": "float16"}
    assert places([host]) == [("ndarray", "float32")]
    assert places([host], framework="busway") == [("DeviceArray", "float32")]
    assert places(both, 0, **narrow) == [("DeviceArray", "float16"), ("ndarray", "float32")]
    assert places(both, "cpu") == [("ndarray", "float32")] * 2


def holds_itself():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ({"a": [1, {"f": print}]}, {}, TypeError, r"state\['a'\]\[1\]\['f'\] is a builtin"),
        ([numpy.array([None])], {}, TypeError, r"state\[0\] has the dtype object"),
        (holds_itself(), {}, ValueError, "holds itself"),
        ("x" * 100_000_000, {}, ValueError, "over 100 MB"),
        ({}, {"metadata": {"step": 1}}, TypeError, "only strings"),
        ({}, {"metadata": {"busway": ""}}, ValueError, "busway's own"),
        ({}, {"vram": -1}, ValueError, "no size"),
        ({}, {"vram": True}, TypeError, "no size"),
        ({}, {"vram": "8"}, ValueError, "needs its unit"),
        ({}, {"max_shard_size": "5 parsecs"}, ValueError, "cannot read"),
        ({}, {"max_shard_size": "5GB"}, ValueError, "needs a folder"),
    ],
    ids=range(11),
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, state, options, error, message):
    busway.save(numbered(1), tmp_path / "a.safetensors")
    with pytest.raises(error, match=message):
        busway.save(state, tmp_path / "a.safetensors", **options)
    assert step_of(tmp_path / "a.safetensors") == 1 and os.listdir(tmp_path) == ["a.safetensors"]


def test_a_bad_path_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, error, message in [
        (tmp_path / "pipe", OSError, "not a plain file"),
        (tmp_path / "pipe" / "a.safetensors", NotADirectoryError, "cannot save"),
        ("s3://bucket/a", ValueError, "is a URL"),
        ("", ValueError, "empty"),
    ]:
        with pytest.raises(error, match=message):
            busway.save({}, path, wait=False)
    assert os.listdir(tmp_path) == ["pipe"]


def with_structure(path, structure):
    save_file({"w": numpy.arange(2, dtype="i4")}, path, {"busway": structure})
    return busway.load(path)


def test_format_1_still_opens(tmp_path):
    structure = """{"format":1,"arrays":[["w","numpy","host"],["w","busway","gpu"]],
    "state":{"dict":[
    ["a",1,{"tuple":[2]}],[{"arrays":[0,2]},{"object":{"class":["collections","OrderedDict"],"items":
    {"dict":[["w"],[{"array":0}]]},"attributes":{"dict":[["_metadata"],[3]]}}},[{"float":"-inf"},
    {"bytes":"AQ=="},{"numpy":["float32",null,"AACAPw=="]},{"set":[1]},{"enum":["gone","E",4]},
    {"object":{"class":["gone","C"],"attributes":{"dict":[["x"],[1]]}}}]]]}}"""
    weight = numpy.arange(2, dtype="i4")
    ordered = OrderedDict(w=weight)
    ordered._metadata = 3
    values = [-numpy.inf, b"\1", numpy.float32(1), {1}, 4, SimpleNamespace(x=1)]
    expected = {"a": [weight, busway.to_device(weight)], 1: ordered, (2,): values}
    assert_same(with_structure(tmp_path / "a.safetensors", structure), expected)


def test_a_structure_that_is_newer_damaged_outdated_or_names_code(tmp_path):
    path, start = tmp_path / "a.safetensors", '{"format":1,"arrays":[["w","numpy","host"]],"state":'
    with pytest.raises(ValueError, match="format 2. Upgrade busway"):
        with_structure(path, '{"format":2}')
    for damaged in ("{", start + '{"array":5}}', start + '{"new":1}}', start + "[" * 100_000):
        with pytest.raises(ValueError, match="a.safetensors.*damaged"):
            with_structure(path, damaged)
    for module, name in [("subprocess", "Popen"), ("this", "s")]:
        found = {"class": [module, name], "attributes": {"dict": [["args"], ["ls"]]}}
        state = with_structure(path, start + json.dumps({"object": found}) + "}")
        assert state == SimpleNamespace(args="ls") and "this" not in sys.modules
    save_file({"renamed": numpy.ones(1)}, path, {"busway": start + "1}"})
    assert list(busway.load(path, framework="busway")) == ["renamed"]


def test_progress_shows_only_on_a_terminal_and_is_cleared(tmp_path, monkeypatch, capsys):
    busway.save(numbered(1), tmp_path)
    monkeypatch.setattr(progress, "DELAY", 0)
    step_of(tmp_path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    busway.save(numbered(1), tmp_path, wait=False).result()
    step_of(tmp_path)
    shown = capsys.readouterr().err
    assert "busway: saving [" in shown and f"busway: loading [{'#' * 20}]" in shown
    assert shown.endswith("\r\x1b[K")


def test_host_arrays_need_no_driver_and_a_forked_child_can_save_them(tmp_path):
    code = f"""
import os
os.chdir({str(tmp_path)!r})
saving = busway.save(numpy.full(40 << 20, 1, "u1"), "parent", wait=False)
for name in ("during", "after"):
    if os.fork() == 0:
        busway.save(numpy.full(40 << 20, 2, "u1"), name)
        raise SystemExit
    assert os.wait()[1] == 0
    saving.result()
print([int(busway.load(name).min()) for name in ("parent", "during", "after")])
"""
    assert run_python(code, LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="") == "[1, 2, 2]\n"
