"""`load` of the files that `torch.save` writes, against `torch.load`."""

import argparse
import gc
import json
import os
import pathlib
import random
import zipfile
from collections import Counter, defaultdict
from types import SimpleNamespace

import busway
import numpy
import pytest
from busway._checkpoints.gc_pause import with_gc_paused
from checkpoint_states import assert_same
from conftest import DEVICE, fetched, run_python
from offload_models import Layers, torch

pytestmark = pytest.mark.usefixtures("torch_gpu")
FORMATS = [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
NODE = b"comegaconf.nodes\nAnyNode\n)\x81"


def checkpoint():
    whole = torch.arange(120.0, device=DEVICE).view(4, 5, 6)
    model = torch.nn.BatchNorm1d(3).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, device=DEVICE)).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [
            whole,
            whole[2],
            whole[:, 1:, ::2],
            whole.mT,
            whole[0, 0].expand(2, 6),
            whole[:0],
        ],
        "dtypes": [whole.to(it) for it in (torch.bool, torch.bfloat16, torch.int64, torch.cfloat)],
        "random": [torch.get_rng_state(), numpy.random.RandomState(1).get_state()],
        "values": [torch.half, torch.device("cuda", 1), whole.shape, b"\xff", {1}, 2**70, 1j],
        "others": [Counter(a=1), defaultdict(list, a=[1]), pathlib.Path("a"), numpy.float64(0.5)],
        "arrays": [numpy.arange(6).reshape(2, 3).T, numpy.array(["a", "bc"])],
    }


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_it_gives_what_was_saved(tmp_path, options):
    state = checkpoint()
    if not options:
        state["newer"] = [state["views"][0].to(it) for it in (torch.float8_e5m2, torch.uint16)]
    torch.save(state, tmp_path / "a.pt", **options)
    assert_same(busway.load(tmp_path / "a.pt", framework="torch"), state)


def test_ties_parameters_and_arguments(tmp_path):
    weight = torch.nn.Parameter(torch.randn(3, 4))
    torch.save([weight, weight.detach(), argparse.Namespace(w=weight)], tmp_path / "no extension")
    first, tied, arguments = busway.load(
        tmp_path / "no extension", dtype="half", framework="busway"
    )
    assert first is tied is arguments.w and type(arguments) is SimpleNamespace
    assert_same(fetched(first), weight.detach().half().numpy())
    assert_same(busway.load(tmp_path / "no extension", "cpu", framework="torch")[0], weight.data)


def test_a_cold_file_whose_elements_cross_the_blocks(tmp_path):
    # The old format does not align its storages.
    whole, path = torch.randn(3000, 3001), tmp_path / "a.pt"
    state = [torch.ones(1, dtype=torch.uint8), whole, whole[7:9], whole[:, ::3]]
    torch.save(state, path, **FORMATS[2])
    with open(path) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    loaded = busway.load(path, dtype="bfloat16", framework="torch")
    assert_same(loaded[1:], [tensor.to(DEVICE, torch.bfloat16) for tensor in state[1:]])


def test_it_needs_no_pytorch(tmp_path):
    torch.save({"w": torch.arange(6).view(2, 3).T}, tmp_path / "a.pt")
    code = f"""
import sys; sys.modules["torch"] = None
print(busway.to_host(busway.load({str(tmp_path)!r}, framework="busway"))["w"].tolist())
"""
    assert run_python(code) == "[[0, 3], [1, 4], [2, 5]]\n"


def test_a_folder_of_shards_fills_a_model(tmp_path):
    saved, model = Layers(3).to(DEVICE).state_dict(), Layers(3).to(DEVICE)
    files = {name: f"pytorch_model-{at % 2}.bin" for at, name in enumerate(saved)}
    for file in set(files.values()):
        torch.save(
            {name: saved[name].cpu() for name in saved if files[name] == file}, tmp_path / file
        )
    with pytest.raises(ValueError, match="several checkpoints"):
        busway.load(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(busway.load(tmp_path, into=model).state_dict(), saved)
    torch.save([("name", torch.ones(1))], tmp_path / "pytorch_model-1.bin")
    with pytest.raises(ValueError, match="pytorch_model-1.bin' holds a list"):
        busway.load(tmp_path)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_no_code_runs(tmp_path, options):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for state, name in [([MakesFolder()], "posix.mkdir"), (torch.nn.ReLU(), "ReLU")]:
        torch.save(state, tmp_path / "a.pt", **options)
        with pytest.raises(ValueError, match=f"a.pt.*({name}|holds a module)"):
            busway.load(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_what_it_cannot_give_is_refused(tmp_path):
    cycle, path = [], tmp_path / "a.pt"
    cycle.append(cycle)
    for state, message in [
        (torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (torch.tensor([1j]).conj(), "conjugated"),
        (numpy.array([None]), "NumPy array of object"),
        (cycle, "holds itself"),
        (torch.ones(1).untyped_storage(), "no tensor"),
    ]:
        torch.save(state, path)
        with pytest.raises(ValueError, match=message):
            busway.load(path)
    for method, message in [(zipfile.ZIP_STORED, "did not write"), (8, "compressed")]:
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr("a/b", "c")
        with pytest.raises(ValueError, match=message):
            busway.load(path)
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(path)
    with pytest.raises(ValueError, match="TorchScript.*torch.jit.load"):
        busway.load(path)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_configs_of_omegaconf_become_dicts_and_lists(tmp_path, options):
    omegaconf = pytest.importorskip("omegaconf")
    plain = {"net": {"sizes": [1, [2.5, {3: None}]], "lr": "${lr}"}, "lr": 0.1, "data": "???"}
    config = omegaconf.OmegaConf.create(plain | {"betas": (0.9, 0.99)})
    plain = omegaconf.OmegaConf.to_container(config)
    # The part comes first, so the whole is pickled as its parent.
    state = [config.net, config, type(config), torch.__version__, torch.ones(2)]
    torch.save(state, tmp_path / "a.pt", **options)
    expected = [plain["net"], plain, dict, str(torch.__version__), torch.ones(2)]
    assert_same(busway.load(tmp_path / "a.pt", "cpu", framework="torch"), expected)


@pytest.mark.parametrize(
    ("levels", "uses", "leaf", "message"),
    [
        (40, 2, b"", "repeats"),
        (12, 2, b"X\0\0\1\0" + b"a" * 2**16, "repeats"),
        (12, 2, b"\x8b\0\0\1\0" + b"a" * 2**16, "repeats"),
        (12, 2, NODE + b"}X\4\0\0\0_valX\0\0\1\0" + b"a" * 2**16 + b"sb", "repeats"),
        (101, 1, b"", "nested"),
    ],
    ids=["tuples", "text", "number", "node", "chain"],
)
def test_the_limits_hold_for_nodes_that_are_filled_late(tmp_path, levels, uses, leaf, message):
    nodes = b"".join(NODE + b"q%c" % at for at in range(levels + 1))
    fill = b"h%c}X\4\0\0\0_val(%stsb"
    # Each node is put in the next one while it is still empty.
    filled = [fill % (at, b"h%c" % (at - 1) * uses) for at in range(levels, 0, -1)]
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"(" + nodes + b"".join(filled) + fill % (0, leaf) + b"t.")
    with pytest.raises(ValueError, match=message):
        busway.load(tmp_path / "a.pt", "cpu")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, request, is_enabled):
    torch.save(torch.ones(1), tmp_path / "good.pt")
    torch.save(torch.nn.ReLU(), tmp_path / "refused.pt")
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    busway.load(tmp_path / "good.pt", "cpu")
    assert gc.isenabled() == is_enabled
    with pytest.raises(ValueError, match="ReLU"):
        busway.load(tmp_path / "refused.pt", "cpu")
    assert gc.isenabled() == is_enabled


def test_a_child_that_is_forked_while_the_collector_is_paused_has_it_running():
    def fork():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
        return gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert with_gc_paused(fork) == (False, 1)


def test_a_config_does_not_lower_the_limit_on_shared_values(tmp_path):
    state = {"config": pytest.importorskip("omegaconf").OmegaConf.create({"rate": 1})}
    torch.save(state | {"rows": [list(range(200)) * 5] * 9000}, tmp_path / "a.pt")
    assert len(busway.load(tmp_path / "a.pt", "cpu")["rows"]) == 9000


def test_shared_values_are_copied_once(tmp_path):
    state = [torch.ones(1)]
    for _ in range(15):
        state = [state, state]
    torch.save(state, tmp_path / "a.pt")
    loaded = busway.load(tmp_path / "a.pt", "cpu")
    is_shared = loaded[0] is loaded[1]
    assert is_shared


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"})" + b"\x85" * 10**6 + b"Ns", "nested"),
        (b"ccollections\ndeque\nq\0" + b"h\0" * 10**5 + b")R" + b"\x85\x85R" * 10**5, "nested"),
        (b"})" + b"".join(b"q%ch%c\x86" % (at, at) for at in range(60)) + b"Ns", "repeats"),
        (b"cbuiltins\nlist\nq\0(" + b"N" * 10**6 + b"tq\1" + b"h\0h\1\x85R" * 10**5, "repeats"),
        (NODE + b"q\0}X\4\0\0\0_valh\0sb", "holds itself"),
        (b"}" + NODE + b"Ns", "unhashable"),
        (b"ctyping\nAny\n", "type hint"),
        (b"c_operator\ngetitem\n]N\x86R", "type hint"),
        (b"comegaconf.nodes\nAnyNode\nN}X\1\0\0\0aNs\x86b", "damaged"),
        (b"ctorch.torch_version\nTorchVersion\nN}X\1\0\0\0aNs\x86b", "damaged"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_pickle_that_would_crash_or_stall_python_is_refused(tmp_path, body, message):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
    with pytest.raises(ValueError, match=f"a.pt.*{message}"):
        busway.load(tmp_path / "a.pt", "cpu")


@pytest.mark.parametrize("options", FORMATS[::2], ids=str)
def test_damage_gives_an_error_that_names_the_file(tmp_path, options):
    path, places = tmp_path / "a.pt", random.Random(1)
    torch.save({"w": torch.ones(3, 2), "n": numpy.ones(2), "step": [1, "a"]}, path, **options)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="a.pt"):
            busway.load(path, "cpu")
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[places.randrange(len(whole))] = places.randrange(256)
        path.write_bytes(damaged)
        try:
            busway.load(path, "cpu")
        except ValueError as error:
            assert "a.pt" in str(error)
