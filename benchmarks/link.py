"""Compares `busway bench link` and `busway check` with NVIDIA's nvbandwidth, on GPU 0.

Run it from the GPU bundle, with nvbandwidth on PATH: `python3 benchmarks/link.py [--rounds N]`.
It prints Markdown, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness import BIN

BUSWAY = str(BIN / "busway")
# nvbandwidth's own size.
SAME_SIZE = ["--size", "512MiB", "--format", "json"]


@dataclass(frozen=True)
class Case:
    """A figure that both tools give: the sum of these cases of each."""

    ours: list[str]
    theirs: list[str]
    tolerance: float = 0.02


def both_ways(engine: str) -> list[str]:
    return [f"{way}_bidirectional_memcpy_{engine}" for way in ("host_to_device", "device_to_host")]


CASES = [
    Case(["up/pinned"], ["host_to_device_memcpy_ce"]),
    Case(["down/pinned"], ["device_to_host_memcpy_ce"]),
    Case(["up/kernel"], ["host_to_device_memcpy_sm"]),
    Case(["down/kernel"], ["device_to_host_memcpy_sm"]),
    Case(["device/copy"], ["device_local_copy"]),
    Case(["latency/zero-copy"], ["host_device_latency_sm"]),
    Case(["both/up/pinned", "both/down/pinned"], both_ways("ce"), 0.05),
    Case(["both/kernel"], both_ways("sm"), 0.05),
]


def run(*command: str) -> tuple[Any, float]:
    """The command's JSON, and its seconds."""
    started = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output), time.perf_counter() - started


def ours(cases: list[str]) -> tuple[float, float]:
    report, seconds = run(BUSWAY, "bench", "--only", ",".join(cases), *SAME_SIZE)
    figures = [
        result["on_gpu"]["median_ns"]
        if result["case"].startswith("latency/")
        else result["gb_per_s"]
        for result in report["results"]
    ]
    assert len(figures) == len(cases), report["failures"]
    return sum(figures), seconds


def theirs(cases: list[str]) -> tuple[float, float]:
    report, seconds = run("nvbandwidth", "--json", "--testcase", *cases)
    tests = report["nvbandwidth"]["testcases"]
    return sum(float(test["bandwidth_matrix"][0][0]) for test in tests), seconds


def agreement(rounds: int) -> Iterator[tuple[str, bool]]:
    for case in CASES:
        # The tools take turns, since the host's memory bandwidth drifts by more than the tolerance.
        pairs = [(theirs(case.theirs)[0], ours(case.ours)[0]) for _ in range(rounds)]
        peer, own = (statistics.median(side) for side in zip(*pairs, strict=True))
        difference = statistics.median(pair[1] / pair[0] for pair in pairs) - 1
        unit = "ns" if case.ours[0].startswith("latency/") else "GB/s"
        cells = (
            f"{' + '.join(case.ours)} | {peer:.1f} {unit} | {own:.1f} {unit} | {difference:+.1%}"
        )
        yield f"{cells} | within {case.tolerance:.0%}", abs(difference) <= case.tolerance


def durations() -> Iterator[tuple[str, bool]]:
    peer = theirs([name for case in CASES for name in case.theirs])[1]
    own = ours([name for case in CASES for name in case.ours])[1]
    yield (
        f"time for those cases | {peer:.1f} s | {own:.1f} s | {own / peer:.2f}× | 0.25×",
        own <= peer / 4,
    )
    peer, own = run("nvbandwidth", "--json")[1], run(BUSWAY, "bench", "--format", "json")[1]
    yield (
        f"time for the default suite | {peer:.1f} s | {own:.1f} s | {own / peer:.2f}× | 1×",
        own <= peer,
    )
    own = run(BUSWAY, "check", "--format", "json")[1]
    yield f"time for `busway check` | | {own:.1f} s | | 3 s", own <= 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each case")
    rounds = parser.parse_args().rounds
    if not shutil.which("nvbandwidth"):
        parser.error("nvbandwidth is not on PATH")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    print("| case | nvbandwidth | busway | difference | target |\n| --- | --- | --- | --- | --- |")
    has_missed = False
    for rows in (agreement(rounds), durations()):
        for row, is_met in rows:
            print(f"| {row}{'' if is_met else ' missed'} |", flush=True)
            has_missed |= not is_met
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
