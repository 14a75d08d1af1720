"""`busway.dcp` and `busway.lightning`, under the libraries that call them."""

import datetime
import errno
import itertools
import os
import pathlib
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import UserDict, defaultdict
from resource import RLIMIT_FSIZE
from zoneinfo import ZoneInfo

import busway
import pytest
from checkpoint_states import assert_same
from conftest import DEVICE
from offload_models import nn, torch

pytestmark = pytest.mark.filterwarnings("ignore")

RANK = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from busway.dcp import StorageReader, StorageWriter

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))

def state(step, *placements):
    whole = torch.arange(35.0).view(5, 7) * step
    parts = [distribute_tensor(whole.clone(), mesh, [it]) for it in placements]
    return {"parts": parts, "plain": whole.bfloat16(), "step": step, "nested": {"name": str(step)}}

def check(step):
    loaded = state(0, Shard(1), Replicate(), Shard(0))
    dcp.load(loaded, storage_reader=StorageReader(folder))
    whole = torch.arange(35.0).view(5, 7) * step
    assert all(torch.equal(part.full_tensor(), whole) for part in loaded["parts"])
    assert torch.equal(loaded["plain"], whole.bfloat16())
    assert (loaded["step"], loaded["nested"]) == (step, {"name": str(step)})

placements = Shard(0), Shard(1), Replicate()
dcp.save(state(1, *placements), storage_writer=StorageWriter(folder))
check(1)

second = state(2, *placements)
saving = dcp.async_save(second, storage_writer=StorageWriter(folder))
second["parts"][0].to_local().zero_(), second["plain"].zero_(), second["nested"].clear()
saving.result()
check(2)
assert len(os.listdir(folder)) == 3
dist.barrier()

class Killed(StorageWriter):
    def finish(self, *arguments, **options):
        os.kill(os.getpid(), 9)

print("checked", flush=True)
dcp.save(state(3, *placements), storage_writer=Killed(folder))
"""


def test_two_ranks_save_reshard_and_survive_a_kill(tmp_path):
    import torch.distributed.checkpoint as dcp
    from busway.dcp import StorageReader, StorageWriter

    folder = tmp_path / "checkpoint"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, folder, it], **options) for it in "01"]
    for rank in ranks:
        printed, errors = rank.communicate()
        assert printed == "checked\n", errors
    assert ranks[0].returncode == -9 and len(os.listdir(folder)) == 5

    state = {"parts": [torch.zeros(5, 7, device=DEVICE) for _ in range(3)], "step": 0}
    dcp.load(state, storage_reader=StorageReader(folder))
    whole = torch.arange(35.0, device=DEVICE).view(5, 7) * 2
    assert_same(state, {"parts": [whole] * 3, "step": 2})
    with pytest.raises(ValueError, match="busway.dcp.StorageReader"):
        busway.load(folder)
    for step in (4, 5):
        state["parts"][1].fill_(step)
        saving = dcp.async_save(state, storage_writer=StorageWriter(folder))
        state["parts"][1].zero_()
        saving.result()
        dcp.load(state, storage_reader=StorageReader(folder))
        assert bool((state["parts"][1] == step).all()) and len(os.listdir(folder)) == 2


def test_a_killed_jobs_files_are_removed_before_the_next_job_writes(tmp_path):
    import torch.distributed.checkpoint as dcp
    from busway.dcp import StorageReader, StorageWriter

    class Failing(StorageWriter):
        def write_data(self, *_):
            raise OSError

    folder, state = tmp_path / "moved", {"w": torch.zeros(3)}
    dcp.save({"w": torch.ones(3)}, storage_writer=StorageWriter(tmp_path / "first"))
    whole = sorted(os.listdir((tmp_path / "first").rename(folder)))
    (folder / f"rank-00001-{1:016x}.safetensors").touch()
    (folder / ".busway-draft-1-2").mkdir()
    (folder / ".busway-draft-1-2" / "lock").touch()
    with pytest.raises(dcp.CheckpointException):
        dcp.save(state, storage_writer=Failing(folder))
    dcp.load(state, storage_reader=StorageReader(folder))
    assert sorted(os.listdir(folder)) == whole and state["w"].all()


def test_no_reader_gives_a_checkpoint_that_the_other_writer_has_replaced(tmp_path):
    import torch.distributed.checkpoint as dcp
    from busway.dcp import StorageReader, StorageWriter

    state = {"w": torch.zeros(3)}
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.save(state, storage_writer=StorageWriter(tmp_path))
    assert len(os.listdir(tmp_path)) == 2
    dcp.save(state, checkpoint_id=tmp_path)
    # A copy of the folder may have its files' times in any order.
    os.utime(tmp_path / ".metadata", (0, 0))
    with pytest.raises(dcp.CheckpointException, match="FileSystemReader"):
        dcp.load(state, storage_reader=StorageReader(tmp_path))


def fit(
    folder, steps, plugin, resumed=None, keeps=({"save_last": True},), weights_only=None, **options
):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self, width=4, **others):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(width, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    torch.manual_seed(1)
    model, batches = Regression(**options), torch.utils.data.DataLoader(torch.randn(4, 4), 2)
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        max_steps=steps,
        plugins=[plugin] if plugin else [],
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, **it) for it in keeps],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches, ckpt_path=resumed, weights_only=weights_only)
    return model


def test_lightning_resumes_from_its_own_checkpoints_and_from_ours(tmp_path):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    fit(tmp_path / "plain", 4, None)
    expected = fit(tmp_path / "plain", 8, None, tmp_path / "plain" / "last.ckpt")
    for name, first in [("ours", CheckpointIO(vram="1GB")), ("own", None)]:
        fit(tmp_path / name, 4, first)
        assert sorted(os.listdir(tmp_path / name)) == ["epoch=1-step=4.ckpt", "last.ckpt"]
        last = tmp_path / name / "last.ckpt"
        assert last.read_bytes().startswith(b"PK") == (name == "own")
        assert busway.load(last, "cpu")["hyper_parameters"] == {"width": 4}
        assert_same(
            fit(tmp_path / name, 8, CheckpointIO(), last).state_dict(), expected.state_dict()
        )


@pytest.mark.parametrize("options", [{"width": 4}, {"activation": nn.ReLU}])
def test_lightning_builds_a_module_from_a_checkpoint(tmp_path, options):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO, load_from_checkpoint

    trained, last = fit(tmp_path, 2, CheckpointIO(), **options), tmp_path / "last.ckpt"
    # A class cannot be saved without pickle.
    assert last.read_bytes().startswith(b"PK") == ("activation" in options)
    loaded = load_from_checkpoint(type(trained), last, map_location="cpu", weights_only=False)
    assert_same(loaded.state_dict(), trained.cpu().state_dict())
    assert loaded.hparams == trained.hparams


class Labelled(int):
    def __init__(self):
        self.label = len


def config(**values):
    return pytest.importorskip("omegaconf").OmegaConf.create(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: config(net={"depth": 3}),
        lambda: config(data="???", token="${oc.env:TOKEN}", folder="${hydra:runtime.cwd}"),
        lambda: config(sizes=[1, 2]).sizes,
        lambda: UserDict(depth=3),
        lambda: defaultdict(str),
        lambda: torch.__version__,
        lambda: Labelled(),
        lambda: pathlib.PureWindowsPath("C:/data"),
        lambda: datetime.datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Paris")),
        lambda: nn.Parameter(torch.ones(2)),
    ],
)
def test_lightning_keeps_the_class_of_a_hyperparameter(tmp_path, monkeypatch, make):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO, load_from_checkpoint

    monkeypatch.setenv("TOKEN", "a secret")
    trained, last = fit(tmp_path, 2, CheckpointIO(), config=make()), tmp_path / "last.ckpt"
    loaded = load_from_checkpoint(type(trained), last, weights_only=False).hparams.config
    assert (type(loaded), repr(loaded)) == (type(make()), repr(make()))
    assert b"a secret" not in last.read_bytes()
    resumed = fit(tmp_path, 4, CheckpointIO(), last, weights_only=False, config=make())
    assert (resumed.global_step, resumed.trainer.ckpt_path) == (4, last)


def test_a_subclass_that_is_defined_in_c_keeps_its_value(tmp_path):
    busway.save(pytest.importorskip("multidict").istr("Host"), tmp_path)
    assert busway.load(tmp_path) == "Host"


class Gain(nn.Parameter):
    pass


def test_lightning_pickles_a_subclass_of_parameter(tmp_path):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    with pytest.warns(UserWarning, match="'gain' is a Parameter"):
        CheckpointIO().save_checkpoint({"gain": Gain(torch.ones(2))}, tmp_path / "a.ckpt")
    assert isinstance(torch.load(tmp_path / "a.ckpt")["gain"], nn.Parameter)


def test_lightning_saves_a_name_without_an_extension_as_a_file(tmp_path):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    plugin = CheckpointIO()
    for value in (1, nn.ReLU, 2):
        plugin.save_checkpoint({"value": value}, tmp_path / "last")
        assert plugin.load_checkpoint(tmp_path / "last", weights_only=False) == {"value": value}


def test_a_config_is_saved_as_plain_values_unless_it_has_interpolations(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "a secret")
    plain, path = {"net": {"sizes": [1, {2: None}]}, "data": "???"}, tmp_path / "a.safetensors"
    busway.save({"config": config(**plain)}, path)
    with pytest.raises(TypeError, match=r"state\['config'\] has interpolations.*to_container"):
        busway.save({"config": config(hub={"token": "${oc.env:TOKEN}"})}, path)
    assert_same(busway.load(path), {"config": plain})


def test_lightning_sees_the_file_that_is_being_written(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    from busway._checkpoints.encoding import Encoder
    from busway.lightning import CheckpointIO, TorchCheckpointIO

    def finish(*arguments, real=Encoder.finish):
        time.sleep(0.2)
        return real(*arguments)

    def symlink(target, link, real=os.symlink):
        real(target, link)
        assert os.path.exists(link)

    monkeypatch.setattr(Encoder, "finish", finish)
    monkeypatch.setattr(os, "symlink", symlink)
    # Both callbacks want the same names, and one of them removes its older files.
    keeps = [{"save_top_k": -1, "every_n_epochs": 1}, {"every_n_epochs": 2, "save_last": "link"}]
    wrapper, inner = TorchCheckpointIO(), CheckpointIO()
    for name in ("save_checkpoint", "remove_checkpoint", "teardown"):
        setattr(wrapper, name, getattr(inner, name))
    for name, plugin in [("plain", None), ("ours", CheckpointIO()), ("wrapped", wrapper)]:
        fit(tmp_path / name, 8, plugin, keeps=keeps)
        assert sorted(os.listdir(tmp_path / name)) == sorted(os.listdir(tmp_path / "plain"))


@pytest.mark.parametrize("counts_versions", [False, True])
def test_lightning_keeps_the_last_link_after_a_failed_save(tmp_path, monkeypatch, counts_versions):
    pytest.importorskip("lightning")
    from busway._checkpoints.encoding import Encoder
    from busway.lightning import CheckpointIO

    saves = itertools.count(1)

    def finish(*arguments, real=Encoder.finish):
        return real(*arguments) if next(saves) < 3 else 1 / 0

    monkeypatch.setattr(Encoder, "finish", finish)
    keeps = [{"save_last": "link", "enable_version_counter": counts_versions}]
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, 8, CheckpointIO(), keeps=keeps)
    assert sorted(os.listdir(tmp_path)) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert busway.load(tmp_path / "last.ckpt", "cpu")["global_step"] == 4


@pytest.mark.parametrize("value", [2, nn.ReLU], ids=["plain", "pickled"])
def test_lightning_replaces_only_plain_files(tmp_path, value):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    os.mkfifo(pipe := tmp_path / "last.ckpt")
    with pytest.raises(OSError, match="not a plain file"):
        CheckpointIO().save_checkpoint({"value": value}, pipe)
    assert pipe.is_fifo() and os.listdir(tmp_path) == ["last.ckpt"]


@pytest.mark.parametrize("value", [2, nn.ReLU], ids=["plain", "pickled"])
def test_lightning_names_the_link_that_it_could_not_replace(tmp_path, value):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    busway.save({"value": 1}, tmp_path / "best.ckpt")
    (last := tmp_path / "last.ckpt").symlink_to("best.ckpt")
    state, limits = {"value": value, "w": torch.ones(9999)}, resource.getrlimit(RLIMIT_FSIZE)
    resource.setrlimit(RLIMIT_FSIZE, (9999, limits[1]))
    try:
        error = pytest.raises(OSError, CheckpointIO().save_checkpoint, state, last).value
    finally:
        resource.setrlimit(RLIMIT_FSIZE, limits)
    assert (error.errno, error.filename) == (errno.EFBIG, str(last))
    assert busway.load(last) == {"value": 1} and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("value", [2, nn.ReLU], ids=["plain", "pickled"])
@pytest.mark.parametrize("path", ["last.ckpt", "~/last.ckpt", "last", "file://{}/last.ckpt"])
def test_lightning_replaces_a_link_and_keeps_its_target(tmp_path, monkeypatch, value, path):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    # Lightning writes through a link if its temporary file is on another file system.
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    plugin, best, last = CheckpointIO(), tmp_path / "best.ckpt", tmp_path / os.path.basename(path)
    path = path.format(tmp_path)
    busway.save({"value": 1}, best)
    best.chmod(0o400)
    last.symlink_to(best.name)
    with pytest.raises(TypeError, match="pickle"):
        plugin.save_checkpoint({"value": threading.Lock()}, path)
    assert last.resolve() == best
    plugin.save_checkpoint({"value": value}, path)
    assert sorted(tmp_path.iterdir()) == [best, last]
    assert not last.is_symlink()
    assert last.stat().st_mode & 0o777 == 0o600
    assert plugin.load_checkpoint(best) == {"value": 1}
    assert plugin.load_checkpoint(last, weights_only=False) == {"value": value}


def test_lightning_never_writes_a_pickle_into_the_old_file(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    plugin, last = CheckpointIO(), tmp_path / "new" / "last.ckpt"
    plugin.save_checkpoint({"value": nn.ReLU}, last)
    os.link(last, tmp_path / "old.ckpt")
    last.chmod(0o640)
    plugin.save_checkpoint({"value": nn.GELU}, last)
    assert last.stat().st_mode & 0o777 == 0o640
    assert torch.load(tmp_path / "old.ckpt", weights_only=False) == {"value": nn.ReLU}
    assert torch.load(last, weights_only=False) == {"value": nn.GELU}


KILLED = """
import resource, signal, sys
from busway.lightning import CheckpointIO

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
CheckpointIO().save_checkpoint({"value": int}, sys.argv[1])
"""


def test_lightning_removes_the_draft_of_a_killed_pickle(tmp_path):
    pytest.importorskip("lightning")
    from busway.lightning import CheckpointIO

    last = tmp_path / "run" / "last.ckpt"
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-B", "-c", KILLED, last], env=variables)
    assert killed.returncode == -signal.SIGXFSZ
    assert not any(path.is_file() for path in tmp_path.iterdir())
    assert [name[:14] for name in os.listdir(last.parent)] == [".busway-draft-"]
    CheckpointIO().save_checkpoint({"value": int}, last)
    assert os.listdir(last.parent) == ["last.ckpt"]


@pytest.mark.parametrize("fails", [False, True])
def test_lightning_removes_a_checkpoint_only_once_the_next_is_on_disk(tmp_path, monkeypatch, fails):
    pytest.importorskip("lightning")
    from busway._checkpoints.encoding import Encoder
    from busway.lightning import CheckpointIO

    plugin, may_write = CheckpointIO(), threading.Event()
    busway.save({"step": 1}, tmp_path / "old.ckpt")

    def finish(*arguments, real=Encoder.finish):
        may_write.wait()
        return real(*arguments) if not fails else 1 / 0

    monkeypatch.setattr(Encoder, "finish", finish)
    plugin.save_checkpoint({"step": 2}, tmp_path / "new.ckpt")
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    was_kept = (tmp_path / "old.ckpt").exists()
    may_write.set()
    if fails:
        pytest.raises(ZeroDivisionError, plugin.teardown)
    plugin.teardown()
    assert was_kept and os.listdir(tmp_path) == ["old.ckpt" if fails else "new.ckpt"]
