"""Times whole jobs: swapping a model to the CPU, saving it, and running Flux in less VRAM.

Models have random weights, so nothing is downloaded. It needs PyTorch, safetensors and diffusers.
Run it from the GPU bundle: `PYTHONPATH=python python3 benchmarks/jobs.py [SUITE...]`.
With `TINY=1` the models are small, which checks the script but measures nothing useful.
It prints Markdown, and exits with 1 if an output differs or a target is missed.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import busway
import torch
from harness import Pair, Processes, Rows, Times, run_suites, side_by_side, take_turns
from models import (
    DEVICE,
    flux_inputs,
    flux_transformer,
    host_copy,
    language_model,
    with_random_weights,
)
from timing import peak_vram, seconds

# The share of the Flux transformer's size that `offload` may use.
VRAM_SHARE = 1 / 3
# A plain turn takes seconds, so there are few. The median leaves out a slow first one.
TURNS = 3

_processes = ExitStack()


def size_of(model: Any) -> int:
    return sum(one.nbytes for one in model.parameters())


def serve() -> None:
    """The workload for harness.py, which uses only PyTorch and safetensors."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    model = with_random_weights(language_model)
    expected = {name: one.clone() for name, one in model.state_dict().items()}

    def is_intact(read: Callable[[str], Any]) -> bool:
        return all(torch.equal(read(name).to(DEVICE), one) for name, one in expected.items())

    def swap() -> float:
        times["out"], times["back"] = seconds(model.cpu), seconds(partial(model.to, DEVICE))
        assert is_intact(model.state_dict().__getitem__), "the weights changed"
        return times["out"] + times["back"]

    def save(is_checked: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            taken = seconds(partial(save_file, model.state_dict(), path))
            if is_checked:
                with safe_open(path, "pt") as file:
                    assert is_intact(file.get_tensor), "the file differs"
        return taken

    times: dict[str, float] = {}
    cases: dict[str, Callable[[], float]] = {
        "size": partial(size_of, model),
        "swap": swap,
        "out": lambda: times["out"],
        "back": lambda: times["back"],
        "save": partial(save, False),
        "save-and-check": partial(save, True),
    }
    for line in sys.stdin:
        print(cases[line.split()[0]](), flush=True)


@cache
def workloads() -> Pair:
    """The two processes start once, for all suites."""
    return _processes.enter_context(side_by_side([sys.executable, __file__, "serve"]))


def compared(name: str, times: Times, target: float) -> tuple[str, bool]:
    cells = f"{times.busway:.2f} s under `busway run`, {times.plain:.2f} s plain: "
    cells += f"{times.speed_up:.1f}× ±{times.spread:.0%}"
    return f"{name} | {cells} | {target:g}×", times.speed_up >= target


def swap() -> Rows:
    pair = workloads()
    name = f"a {pair.plain.time('size') / 1e9:.1f} GB model"
    halves: dict[str, tuple[list[float], list[float]]] = {"out": ([], []), "back": ([], [])}

    def round_trip(side: int) -> float:
        processes = (pair.plain, pair.busway)[side]
        taken = processes.time("swap")
        for case, sides in halves.items():
            sides[side].append(processes.time(case))
        return taken

    whole = take_turns(partial(round_trip, 0), partial(round_trip, 1), TURNS, warm_up=False)
    out, back = (Times.of(*sides) for sides in halves.values())
    yield compared(f"{name}, `.cpu()`", out, 8)
    yield compared(f"{name}, `.cuda()`", back, 3)
    yield compared(f"{name}, to the CPU and back", whole, 5)


def save() -> Rows:
    pair = workloads()

    def turns(processes: Processes) -> Callable[[], float]:
        """The first turn also reads the file back."""
        cases = iter(["save-and-check"])
        return lambda: processes.time(next(cases, "save"))

    times = take_turns(turns(pair.plain), turns(pair.busway), TURNS, warm_up=False)
    size = pair.plain.time("size")
    yield compared(f"{size / 1e9:.1f} GB, safetensors `save_file` to the page cache", times, 2)


def flux() -> Rows:
    # The other suites' processes hold host memory and VRAM.
    _processes.close()
    workloads.cache_clear()
    resident = with_random_weights(flux_transformer)
    size, offloaded = size_of(resident), host_copy(resident)
    batches = {batch: flux_inputs(batch) for batch in (1, 4)}

    def step(model: Any, batch: int) -> Any:
        with torch.no_grad():
            return model(**batches[batch]).sample

    resident_peaks = {batch: peak_vram(partial(step, resident, batch)) for batch in batches}
    started = time.perf_counter()
    busway.offload(offloaded, vram=int(size * VRAM_SHARE))
    taken = time.perf_counter() - started
    name = f"a {size / 1e9:.1f} GB Flux transformer, offloaded in {taken:.1f} s"
    # `offload` settles on its placement after eight passes.
    for _ in range(10):
        step(offloaded, 1)
    is_same = all(torch.equal(step(offloaded, one), step(resident, one)) for one in batches)
    yield f"{name} | outputs {'identical' if is_same else 'differ'} | identical", is_same

    def timer(model: Any, batch: int) -> Callable[[], float]:
        return partial(seconds, partial(step, model, batch), 0)

    steps = {one: take_turns(timer(resident, one), timer(offloaded, one), 7) for one in batches}
    del resident
    for batch, target in (1, 0.7), (4, 0.93):
        times, peak = steps[batch], resident_peaks[batch]
        cells = f"{times.busway * 1e3:.0f} ms, {times.plain * 1e3:.0f} ms resident: "
        cells += f"{times.speed_up:.0%} ±{times.spread:.0%} of its speed"
        yield f"a step at batch {batch} | {cells} | {target:.0%}", times.speed_up >= target
        own = peak_vram(partial(step, offloaded, batch)) + busway._native.UNPACKING_BYTES
        cells = f"{own / 1e9:.1f} GB, {peak / 1e9:.1f} GB resident: {own / peak:.0%}"
        yield f"its peak VRAM, with activations | {cells} | at most 55%", own <= 0.55 * peak


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve()
    else:
        with _processes:
            status = run_suites(__doc__, {suite.__name__: suite for suite in (swap, save, flux)})
        sys.exit(status)
