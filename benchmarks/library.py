"""Times the library beside each framework's own idioms, and beside other loaders.

Run it from the GPU bundle: `PYTHONPATH=python python3 benchmarks/library.py [SUITE...]`.
It prints Markdown, and exits with 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

import busway
import numpy
import torch
from harness import BIN, Rows, run_suites
from timing import PAUSE, Work, in_turns

os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_FLAGS="--xla_gpu_autotune_level=0")
FLOATS = 64 << 20


def against(
    name: str,
    ours: Work,
    idioms: dict[str, Work],
    target: float,
    show: Callable[[float], str],
    pause: float = PAUSE,
) -> tuple[str, bool]:
    times = in_turns({"": ours, **idioms}, 7 if pause else 21, pause)
    own, best = times.pop(""), min(times, key=times.__getitem__)
    ratio = times[best] / own
    cells = f"{show(own)}, {ratio:.2f}× `{best}` at {show(times[best])}"
    return f"{name} | {cells} | {target:g}×", ratio >= target


def rate_of(size: int) -> Callable[[float], str]:
    return lambda time: f"{size / time / 1e9:.1f} GB/s"


def large() -> Rows:
    import cupy
    import cupyx
    import jax

    compare = partial(against, target=2, show=rate_of(4 * FLOATS))
    array = numpy.random.default_rng(0).random(FLOATS, "float32")
    tensor, out = torch.from_numpy(array).clone(), numpy.ones_like(array)
    out_tensor = torch.from_numpy(out)
    on_torch, on_cupy, on_jax = tensor.cuda(), cupy.asarray(array), jax.device_put(array)

    def pinned() -> Any:
        return tensor.pin_memory().cuda(non_blocking=True)

    idioms = {"x.cuda()": tensor.cuda, "x.pin_memory().cuda(non_blocking=True)": pinned}
    yield compare("PyTorch `to_device`", partial(busway.to_device, tensor), idioms)
    yield compare("PyTorch `to_host`", partial(busway.to_host, on_torch), {"x.cpu()": on_torch.cpu})
    yield compare(
        "PyTorch `to_host(out=)`",
        partial(busway.to_host, on_torch, out=out_tensor),
        {
            "out.copy_(x)": partial(out_tensor.copy_, on_torch),
            "out.copy_(pinned.copy_(x))": lambda: out_tensor.copy_(
                torch.empty(FLOATS, pin_memory=True).copy_(on_torch)
            ),
        },
    )
    yield compare(
        "CuPy `to_device`",
        partial(busway.to_device, array, framework="cupy"),
        {"asarray(x)": partial(cupy.asarray, array), "y.set(x)": partial(on_cupy.set, array)},
    )
    yield compare("CuPy `to_host`", partial(busway.to_host, on_cupy), {"x.get()": on_cupy.get})
    yield compare(
        "CuPy `to_host(out=)`",
        partial(busway.to_host, on_cupy, out=out),
        {
            "x.get(out=out)": partial(on_cupy.get, out=out),
            "copyto(out, x.get(out=pinned))": lambda: numpy.copyto(
                out, on_cupy.get(out=cupyx.empty_like_pinned(out))
            ),
        },
    )
    yield compare(
        "JAX `to_device`",
        partial(busway.to_device, array, framework="jax"),
        {"device_put(x)": partial(jax.device_put, array)},
    )
    # JAX keeps an array's host copy, so each turn needs a new array. It frees it at its next call.
    yield compare(
        "JAX `to_host`",
        lambda: busway.to_host(on_jax + 1),
        {"device_get(x)": lambda: (jax.device_get(on_jax + 1).size, on_jax[0] + 1)[1]},
    )
    yield compare(
        "NumPy `to_device`, to a `DeviceArray`",
        partial(busway.to_device, array),
        {"cupy.asarray(x)": partial(cupy.asarray, array)},
    )
    yield compare(
        "PyTorch `to_device(dtype=bfloat16)`",
        partial(busway.to_device, tensor, dtype="bfloat16"),
        {"x.bfloat16().cuda()": lambda: tensor.bfloat16().cuda()}
        | {"x.pin_memory().cuda().bfloat16()": lambda: pinned().bfloat16()},
    )
    columns = tensor.view(8192, -1)[:, 1::2]
    yield against(
        "PyTorch `to_device`, every other column",
        partial(busway.to_device, columns),
        {
            "x.cuda()": columns.cuda,
            "x.pin_memory().cuda()[:, 1::2].contiguous()": lambda: (
                pinned().view(8192, -1)[:, 1::2].contiguous()
            ),
        },
        2,
        rate_of(2 * FLOATS),
    )


def copy_one_by_one(copy: Callable[..., object], *arguments: list[Any]) -> list[object]:
    return list(map(copy, *arguments))


def small() -> Rows:
    tensors = [torch.rand(1024) for _ in range(1000)]
    uneven = [torch.rand(size % 7 + 1, size) for size in range(1, 1001)]
    on_gpu = busway.to_device(tensors)
    compare = partial(against, pause=0, show=lambda time: f"{time * 1e3:.1f} µs each")

    def each(copy: Callable[[Any], object], among: list[Any] = tensors) -> Work:
        return partial(copy_one_by_one, copy, among)

    cuda, cpu = torch.Tensor.cuda, torch.Tensor.cpu
    up, down = busway.to_device, busway.to_host
    yield compare("1,000 tensors of 4 KiB", partial(up, tensors), {"x.cuda()": each(cuda)}, 5)
    yield compare(
        "1,000 of uneven shapes", partial(up, uneven), {"x.cuda()": each(cuda, uneven)}, 2
    )
    yield compare("1,000 to the host", partial(down, on_gpu), {"x.cpu()": each(cpu, on_gpu)}, 2)
    yield compare("one tensor of 4 KiB", each(up), {"x.cuda()": each(cuda)}, 1)
    yield compare("one to the host", each(down, on_gpu), {"x.cpu()": each(cpu, on_gpu)}, 1)
    threes = [on_gpu[start : start + 3] for start in range(0, 999, 3)]
    yield compare("three to the host", each(down, threes), {"x.cpu()": each(cpu, on_gpu[1:])}, 1)


def medium() -> Rows:
    """256 MiB in tensors that get a DMA each."""
    for kib in (256, 1024):
        tensors = [torch.rand(kib * 256) for _ in range(FLOATS // (kib * 256))]
        on_gpu, name = busway.to_device(tensors), f"{len(tensors):,} tensors of {kib:,} KiB"
        compare = partial(against, target=2, show=rate_of(4 * FLOATS))
        peer = partial(copy_one_by_one, torch.Tensor.cuda, tensors)
        yield compare(name, partial(busway.to_device, tensors), {"x.cuda()": peer})
        peer = partial(copy_one_by_one, torch.Tensor.copy_, tensors, on_gpu)
        down = partial(busway.to_host, on_gpu, out=tensors)
        yield compare("the same to the host, with `out=`", down, {"out.copy_(x)": peer})


def share_row(name: str, copies: float, compute: float, both: float) -> tuple[str, bool]:
    share = max(copies, compute) / both
    times = (
        f"copies {copies * 1e3:.0f} ms, compute {compute * 1e3:.0f} ms, both {both * 1e3:.0f} ms"
    )
    return f"{name} | {share:.1%}: {times} | 95%", share >= 0.95


def prefetch_in(
    framework: Any, batches: list[Any], wait: Callable[[Any], object]
) -> tuple[str, bool]:
    weights = busway.to_device(batches[0], framework=framework)

    def loop(source: Iterable[Any], rows: int) -> object:
        for batch in source:
            result = batch[:rows] @ weights if rows else batch
        return wait(result)

    def copies() -> object:
        return loop((busway.to_device(batch, framework=framework) for batch in batches), 0)

    def compute() -> object:
        return loop([weights] * len(batches), rows)

    def both() -> object:
        return loop(busway.prefetch(batches, framework=framework), rows)

    rows = 2048
    for _ in range(2):
        times = in_turns({"copies": copies, "compute": compute}, 1)
        rows = min(4096, round(rows * times["copies"] / times["compute"] / 128) * 128)
    times = in_turns({"copies": copies, "compute": compute, "both": both}, 5)
    return share_row(f"`prefetch`, {framework}, {len(batches)} batches of 64 MiB", **times)


def prefetch() -> Rows:
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    first = numpy.random.default_rng(0).random((4096, 4096), "float32")
    batches = [first + number for number in range(8)] * 16
    for framework in ("torch", "cupy"):
        yield prefetch_in(framework, batches, lambda _: None)
    yield prefetch_in("jax", batches, jax.block_until_ready)


def pipeline() -> Rows:
    for line in subprocess.check_output([BIN / "pipeline_rates"], text=True).splitlines():
        name, *times = line.split("|")
        yield share_row(f"`Pipeline`, 128 times {name}", *map(float, times))


def bandwidth_limit() -> float:
    """Bytes a second: the lesser of the PCIe bandwidth and that of a parallel host copy."""
    options = ["--only", "up/pinned,host/copy", "--size", "1GiB", "--load-busy", "--format", "json"]
    results = json.loads(subprocess.check_output([BIN / "busway", "bench", *options]))["results"]
    return 1e9 * min(float(result["gb_per_s"]) for result in results)


def other_loaders(file: str) -> dict[str, Work]:
    from safetensors.torch import load_file

    loaders: dict[str, Work] = {"safetensors": partial(load_file, file, device="cuda")}
    if find_spec("instanttensor"):
        import instanttensor

        def instant(mode: object) -> object:
            with instanttensor.safe_open(file, framework="pt", device=0, backend=mode) as opened:
                return dict(opened.tensors())

        # Its other modes bypass the page cache.
        modes = [mode for mode in instanttensor.Backend if mode.name.endswith(("MMAP", "BUFFERED"))]
        loaders |= {f"InstantTensor {mode.name}": partial(instant, mode) for mode in modes}
    return loaders


def load() -> Rows:
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.safetensors"
        weights = {
            str(index): torch.randn(4096, 8192, device="cuda").bfloat16() for index in range(64)
        }
        save_file(busway.to_host(weights), file)
        assert all(torch.equal(found, weights[name]) for name, found in busway.load(file).items())
        size, limit = os.path.getsize(file), bandwidth_limit()
        times = in_turns({"": partial(busway.load, file), **other_loaders(file)}, 3)
    own, show = times.pop(""), rate_of(size)
    share = size / own / limit
    yield f"`load`, 4.3 GB | {show(own)}, {share:.0%} of {limit / 1e9:.1f} GB/s | 90%", share >= 0.9
    for name, other in times.items():
        yield f"the same | {other / own:.2f}× {name} at {show(other)} | 1×", own < other


if __name__ == "__main__":
    suites = (large, small, medium, prefetch, pipeline, load)
    sys.exit(run_suites(__doc__, {suite.__name__: suite for suite in suites}))
