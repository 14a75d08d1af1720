"""`save` and `load` beside PyTorch, safetensors, and any InstantTensor or fastsafetensors.

GIB is the state's size (4), and SHAPES its forms ("large,small": 64 or 4,096 tensors). The files go
under FOLDER (the working one). DEVICE=cpu only checks that the script runs. `stall` makes eight
saves before its first row, so each background save is also logged to stderr.
"""

import gc
import mmap
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import busway
import torch
import torch.distributed.checkpoint as dcp
from busway.dcp import StorageWriter
from harness import Rows, run_suites
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DEVICE = os.environ.get("DEVICE", "cuda")
PIECE = 16 << 20
SIZE = max(int(float(os.environ.get("GIB", 4)) * 2**30) // PIECE, 1) * PIECE
COUNTS = {"large": 64, "small": 4096}
SHAPES = os.environ.get("SHAPES", "large,small").split(",")
State = dict[str, Any]
Work = Callable[[], Any]


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def timed(work: Work) -> tuple[float, Any]:
    """The seconds until the work has returned and the GPU is idle, and its result."""
    gc.collect()
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - started, result


def rate(seconds: float) -> str:
    return f"{SIZE / seconds / 1e9:.2f} GB/s"


def new_state(count: int) -> State:
    length = SIZE // count // 4
    return {f"layers.{at}.weight": torch.randn(length, device=DEVICE) for at in range(count)}


def check(found: State, state: State) -> None:
    assert found.keys() == state.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in state.items())


@contextmanager
def new_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=os.environ.get("FOLDER", ".")) as folder:
        yield folder
    os.sync()


def in_each_shape(suite: Callable[[State, str], Rows]) -> Callable[[], Rows]:
    def run() -> Rows:
        for shape in SHAPES:
            with new_folder() as folder:
                for row, is_met in suite(new_state(COUNTS[shape]), folder):
                    yield f"{COUNTS[shape]} tensors: {row}", is_met

    return run


def background(save: Callable[[str], Any], folder: str) -> tuple[float, float]:
    """The stall, and the seconds until it is on disk. Each save is to a new path."""
    path = tempfile.mkdtemp(dir=folder)
    stall, future = timed(partial(save, path))
    resumed = time.perf_counter()
    future.result()
    total = stall + time.perf_counter() - resumed
    print(f"stalled for {stall:.3f} s, and on disk in {total:.2f} s", file=sys.stderr, flush=True)
    shutil.rmtree(path)
    return stall, total


def stall(state: State, folder: str) -> Rows:
    writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=DEVICE == "cuda", thread_count=8)

    def peer(path: str) -> Any:
        return dcp.async_save(state, checkpoint_id=path, storage_writer=writer)

    (peer_first, _), *laters = (background(peer, folder) for _ in range(3))
    peer_later, peer_total = min(laters)
    writer.state_dict_cache = None
    getattr(torch._C, "_host_emptyCache", int)()

    busway.empty_cache()
    save = partial(busway.save, state, wait=False)
    (first, _), *laters = (background(save, folder) for _ in range(3))
    later, total = min(laters)
    spare = [background(partial(save, vram=SIZE), folder)[0] for _ in range(2)]
    times = f"{first * 1e3:.0f} ms, {peer_first / first:.1f}× shorter than DCP's {peer_first:.2f} s"
    yield f"the first save's stall | {times} | 5×", peer_first / first >= 5
    times = f"{later * 1e3:.0f} ms, {rate(later)}; DCP {peer_later * 1e3:.0f} ms"
    yield f"a later save's stall | {times} | 40 GB/s", SIZE / later >= 40e9
    times = f"{spare[1] * 1e3:.1f} ms (first {spare[0] * 1e3:.1f}), {peer_later / spare[1]:.1f}×"
    yield f"the same with `vram=` | {times} shorter than DCP's | 10×", peer_later / spare[1] >= 10
    yield f"until it is on disk | {total:.2f} s; DCP {peer_total:.2f} s | 1×", total <= peer_total


def disk_seconds(path: str, writes: bool) -> float:
    """The disk alone, with `O_DIRECT` on many threads."""
    threads = 8 if writes else 16
    file = os.open(path, os.O_DIRECT | (os.O_WRONLY | os.O_CREAT if writes else os.O_RDONLY))
    buffers = [mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE) for _ in range(threads)]
    noise = os.urandom(PIECE)
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(noise)

    def transfer(thread: int) -> None:
        for offset in range(thread * PIECE, SIZE, threads * PIECE):
            assert (os.pwritev if writes else os.preadv)(file, [buffers[thread]], offset) == PIECE

    def run() -> None:
        if writes:
            os.posix_fallocate(file, 0, SIZE)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(transfer, range(threads)))
        if writes:
            os.fsync(file)

    seconds, _ = timed(run)
    os.close(file)
    return seconds


def flush(path: str, drops: bool = False) -> None:
    with open(path) as file:
        os.fsync(file.fileno())
        if drops:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(state: State, folder: str) -> Rows:
    def peer() -> None:
        save_file(state, f"{folder}/peer")
        flush(f"{folder}/peer")

    busway.empty_cache()
    limit = disk_seconds(f"{folder}/raw", writes=True)
    os.remove(f"{folder}/raw")
    os.sync()
    own, _ = timed(partial(busway.save, state, f"{folder}/own.safetensors"))
    other, _ = timed(peer)
    times = f"{own:.2f} s, {limit / own:.0%} of the disk's {rate(limit)}"
    yield f"a blocking save | {times} | 90%", limit / own >= 0.9
    yield f"the same | {other / own:.2f}× safetensors at {other:.2f} s | 2×", other / own >= 2


def training() -> Rows:
    """Short kernels and a read of the loss in each step, so any delay to the host shows."""
    width = 2048 if DEVICE == "cuda" else 32
    layers = (torch.nn.Linear(width, width, device=DEVICE) for _ in range(12))
    model, batch = torch.nn.Sequential(*layers), torch.randn(width // 2, width, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def steps_until(is_over: Callable[[], bool]) -> float:
        steps, started = 0, time.perf_counter()
        while steps == 0 or not is_over():
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
            steps += 1
        return steps / (time.perf_counter() - started)

    def alone() -> float:
        end = time.perf_counter() + 1
        return steps_until(lambda: time.perf_counter() > end)

    state = new_state(COUNTS[SHAPES[-1]])
    alone()
    before = alone()
    for name, vram in (("", 0), (", with `vram=`", SIZE)):
        shares = []
        for _ in range(3):
            with new_folder() as folder:
                saving = busway.save(state, folder, wait=False, vram=vram)
                during, _, after = steps_until(saving.done), saving.result(), alone()
            shares.append(2 * during / (before + after))
            before = after
        least, share, most = sorted(shares)
        times = f"{share:.1%} ({least:.1%} to {most:.1%}), at {during:.0f} steps a second"
        yield f"training speed while it writes{name} | {times} | 97%", share >= 0.97


@cache
def link_seconds() -> float:
    """What the state would take from pinned memory."""
    pinned = torch.empty(SIZE // 16, dtype=torch.uint8, pin_memory=DEVICE == "cuda")
    there = torch.empty_like(pinned, device=DEVICE)
    return 16 * min(timed(partial(there.copy_, pinned))[0] for _ in range(3))


def cached(state: State, folder: str) -> Rows:
    path = f"{folder}/state.pt"
    torch.save(state, path)
    flush(path)
    load = partial(busway.load, path, DEVICE)
    check(load(), state)
    own = min(timed(load)[0] for _ in range(3))
    torch.cuda.empty_cache()
    fresh = timed(load)[0]
    other, share = timed(partial(torch.load, path))[0], link_seconds() / own
    times = f"{rate(own)}, {share:.0%} of the link; `torch.load` {rate(other)}"
    yield f"a `.pt` file in the page cache | {times} | 80%", share >= 0.8
    yield f"the same while PyTorch's allocator grows | {rate(fresh)} |", True


def with_safetensors(path: str) -> State:
    if not hasattr(safe_open, "prefetch") or DEVICE != "cuda":
        return dict(load_file(path, DEVICE))
    # This is the fast path of safetensors 0.9.
    with safe_open(path, "pt", device=0, backend="pread") as file, file.prefetch() as loader:
        return dict(loader)


def with_instanttensor(path: str) -> State:
    import instanttensor

    with instanttensor.safe_open(path, framework="pt", device=0) as opened:
        return dict(opened.tensors())


def with_fastsafetensors(path: str) -> State:
    from fastsafetensors import fastsafe_open

    device = "cuda:0" if DEVICE == "cuda" else DEVICE
    # Each block is read by one of its 16 threads, and by default a file is one block.
    with fastsafe_open(path, device=device, nogds=True, max_copy_block_size=SIZE // 16) as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118


COLD_PEERS = {
    "safetensors": with_safetensors,
    "instanttensor": with_instanttensor,
    "fastsafetensors": with_fastsafetensors,
}


def cold(state: State, folder: str) -> Rows:
    path, short = f"{folder}/state.safetensors", f"{folder}/short.safetensors"
    busway.save(state, path)
    busway.save(dict(list(state.items())[: len(state) // 64]), short)

    def seconds(load: Callable[[str], State]) -> float:
        # Each library starts outside the measurement, and none finds GPU memory that another freed.
        load(short)
        gc.collect()
        torch.cuda.empty_cache()
        flush(path, drops=True)
        taken, found = timed(partial(load, path))
        check(found, state)
        return taken

    # A virtual disk's first read can differ from its later ones.
    limit = [disk_seconds(path, writes=False) for _ in range(2)][-1]
    own = seconds(partial(busway.load, device=DEVICE))
    times = f"{rate(own)}, {limit / own:.0%} of the disk's {rate(limit)}"
    yield f"a cold file | {times} | 90%", limit / own >= 0.9
    for name in filter(find_spec, COLD_PEERS):
        try:
            other = seconds(COLD_PEERS[name])
        except Exception as error:
            yield f"the same | {name} failed: {error!r} | 1×", False
        else:
            times = f"{other / own:.2f}× {name} {version(name)} at {rate(other)}"
            yield f"the same | {times} | 1×", own <= other


def distributed() -> Rows:
    """`async_save` on one rank, with busway's writer and with PyTorch's default one."""
    state = new_state(COUNTS[SHAPES[0]])

    def own(path: str) -> Any:
        return dcp.async_save(state, storage_writer=StorageWriter(path))

    with new_folder() as folder:
        other = background(lambda path: dcp.async_save(state, checkpoint_id=path), folder)
        for name in ("first", "later"):
            stall, total = background(own, folder)
            times = (
                f"{stall:.3f} s, on disk in {total:.2f} s; DCP's {other[0]:.2f} and {other[1]:.2f}"
            )
            yield f"`StorageWriter`, {name} stall | {times} | 1×", stall < other[0]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing")
    # CUDA and the kernels start here, and not in a measurement.
    with new_folder() as warm_up:
        busway.save([torch.ones(9, device=DEVICE) for _ in range(9)], warm_up)
        busway.load(warm_up)
        dcp.save({"a": torch.ones(9, device=DEVICE)}, checkpoint_id=warm_up)
    suites = {suite.__name__: in_each_shape(suite) for suite in (stall, disk, cached, cold)}
    sys.exit(run_suites(__doc__, suites | {"training": training, "distributed": distributed}))
