"""Times H2D copies of odd sizes and layouts through each interface, and puts the worst first.

The sizes are drawn from `SEED`. Each is compared with the limit, a pinned copy of its size.
Run it from the GPU bundle: `PYTHONPATH=python python3 benchmarks/untuned.py [SUITE...]`.
It prints Markdown, and exits with 1 if a case is over 3% slower than PyTorch's plain copy.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import product

from harness import BIN, BUSWAY, Processes, Rows, run_suites

KINDS = ("unaligned", "strided", "file")
_draw = random.Random(os.environ.get("SEED", "1"))
SIZES = [_draw.randrange(least, 4 * least) for least in (1 << 14, 1 << 20, 1 << 23, 1 << 26)]


def serve(way: str) -> None:
    """The PyTorch side of the protocol in harness.py."""
    import busway
    import torch

    longest, send = SIZES[-1], busway.to_device if way == "library" else torch.Tensor.cuda
    noise = torch.randint(256, (2 * longest + 8 - 2 * longest % 8,), dtype=torch.uint8)
    with tempfile.NamedTemporaryFile() as file:
        noise[:longest].numpy().tofile(file.name)
        mapped = torch.from_file(file.name, size=longest, dtype=torch.uint8)
    sources = {"unaligned": noise[1:], "strided": noise.view(torch.int32)[::2], "file": mapped}
    for source in sources.values():
        assert torch.equal(send(source).cpu(), source)
    for line in sys.stdin:
        kind, size = line.split()
        source = sources[kind][: int(size) // sources[kind].element_size()]
        # The GPU takes some time to switch to another process.
        send(noise[:8]).cpu()
        started = time.perf_counter()
        send(source)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        # After gathering, PyTorch's threads spin on every core, which would slow the next side.
        time.sleep(0.05 if kind == "strided" and way == "plain" else 0)
        print(seconds, flush=True)


def compare(setting: str, before: list[str], count: int) -> Rows:
    python = [sys.executable, __file__, "serve"]
    commands = {
        "plain": [*python, "plain"],
        "`busway run`": [*BUSWAY, *python, "plain"],
        "Python": [*python, "library"],
        "Rust": [str(BIN / "engine_copies"), str(SIZES[-1])],
    }
    sides = {name: Processes([*before, *command], count) for name, command in commands.items()}
    found = []
    for kind, size in product(KINDS, SIZES):
        works = {name: partial(side.time, kind, size) for name, side in sides.items()}
        works["limit"] = partial(sides["Rust"].time, "limit", size)
        turns = [{name: work() for name, work in works.items()} for _ in range(10)][1:]
        times = {name: statistics.median(turn[name] for turn in turns) for name in works}
        plain, limit = times.pop("plain"), times.pop("limit")
        for name, own in times.items():
            cells = f"{name}, {kind}, {size:,} bytes, {setting} | {limit / own:.0%} of the limit"
            found.append(
                (limit / own, f"{cells}, {plain / own:.2f}× plain | 0.97×", own < 1.03 * plain)
            )
    for side in sides.values():
        side.finish()
    for _, row, is_met in sorted(found):
        yield row, is_met


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(sys.argv[2])
        sys.exit()
    two = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    suites = {
        "alone": partial(compare, "alone", [], 1),
        "two-cores": partial(compare, "two cores", ["taskset", "--cpu-list", two], 1),
        "processes": partial(compare, "three processes", [], 3),
    }
    sys.exit(run_suites(__doc__, suites))
