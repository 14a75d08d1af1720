"""Runs a workload with and without busway, and has the two take turns.

A workload reads lines `CASE BYTES` on stdin, and answers each with the seconds that it took.
"""

import argparse
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The GPU bundle has the programs beside this folder.
BIN = Path(__file__).resolve().parent.parent / "bin"
BUSWAY = [str(BIN / "busway"), "run", "--quiet", "--"]


# A table's rows, each with whether its target is met.
Rows = Iterator[tuple[str, bool]]


def run_suites(description: str, suites: Mapping[str, Callable[[], Rows]]) -> int:
    """Prints the rows of the suites that the arguments name, and gives the exit status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
    chosen = parser.parse_args().suites
    if unknown := set(chosen) - set(suites):
        parser.error(f"there is no suite {unknown.pop()}")
    print("| case | measured | target |\n| --- | --- | --- |")
    has_missed = False
    for name in chosen or suites:
        for row, is_met in suites[name]():
            print(f"| {row}{'' if is_met else ' missed'} |", flush=True)
            has_missed |= not is_met
    return int(has_missed)


def span_of(report: Any) -> float:
    """A report's nanoseconds, without the warm-up and the recorder's own cost."""
    parts = ("compute_ns", "transfer_ns", "communication_ns", "host_ns")
    return float(sum(report["split"][part] for part in parts))


@dataclass(frozen=True)
class Times:
    """Median seconds. The pairs' ratios give the speed-up (median) and spread (half the IQR)."""

    plain: float
    busway: float
    speed_up: float
    spread: float

    @classmethod
    def of(cls, plain: Sequence[float], busway: Sequence[float]) -> "Times":
        ratios = (theirs / ours for theirs, ours in zip(plain, busway, strict=True))
        low, middle, high = statistics.quantiles(ratios)
        spread = (high - low) / 2 / middle
        return cls(statistics.median(plain), statistics.median(busway), middle, spread)


def take_turns(
    plain: Callable[[], float], busway: Callable[[], float], samples: int, warm_up: bool = True
) -> Times:
    """Alternates between the two, swapping which goes first."""
    if warm_up:
        plain(), busway()
    pairs = [
        (plain(), busway()) if turn % 2 else (busway(), plain())[::-1] for turn in range(samples)
    ]
    return Times.of(*zip(*pairs, strict=True))


class Processes:
    """Copies of one workload, which run each case at the same time."""

    def __init__(self, command: Sequence[str], count: int) -> None:
        self.all = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]

    def time(self, case: str, size: int = 0) -> float:
        """The slowest process's seconds."""
        for process in self.all:
            print(case, size, file=process.stdin, flush=True)
        answers = [process.stdout.readline() if process.stdout else "" for process in self.all]
        if "" in answers:
            raise RuntimeError(f"{self.all[0].args!r} ended early")
        return max(map(float, answers))

    def finish(self) -> None:
        """Ends the workload, whose last act may be to check its bytes."""
        for process in self.all:
            process.communicate()
            if process.returncode:
                raise RuntimeError(f"{process.args!r} failed")


@dataclass(frozen=True)
class Pair:
    plain: Processes
    busway: Processes
    # Put before each case that the plain side runs.
    prefix: str = ""

    def compare(self, case: str, size: int = 0, samples: int = 9) -> Times:
        return take_turns(
            lambda: self.plain.time(self.prefix + case, size),
            lambda: self.busway.time(case, size),
            samples,
        )


@contextmanager
def side_by_side(command: Sequence[str], count: int = 1) -> Iterator[Pair]:
    """The workload without busway and with it, `count` processes of each."""
    pair = Pair(Processes(command, count), Processes([*BUSWAY, *command], count))
    yield pair
    pair.plain.finish()
    pair.busway.finish()


@contextmanager
def in_one_process(command: Sequence[str], cores: Sequence[int]) -> Iterator[Pair]:
    """One process under busway on these cores, whose `direct-` cases bypass the hooks."""
    process = Processes(["taskset", "--cpu-list", ",".join(map(str, cores)), *BUSWAY, *command], 1)
    yield Pair(process, process, "direct-")
    process.finish()
