"""Times `busway run` on mapped files, runs, 2D and 3D copies and pinned allocations.

Run it from the GPU bundle: `python3 benchmarks/routes.py [SUITE...]`. One process alternates
between busway's hooks and the driver's own functions. The targets are for a PCIe 5.0 x16 link.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import BIN, Pair, Rows, Times, in_one_process, run_suites, take_turns
from run import KIB, MIB, NEVER_SLOWER, size_name

CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def workload(cores: int, *arguments: str) -> Iterator[Pair]:
    with in_one_process([str(BIN / "route_copies"), *arguments], CORES[-cores:]) as pair:
        yield pair


def rate(size: int, seconds: float) -> str:
    return f"{size / seconds / 1e9:.1f} GB/s"


def against(pair: Pair, limit: str, case: str, size: int, samples: int = 9) -> Times:
    """The `limit` case takes the place of the plain one."""
    return take_turns(
        lambda: pair.busway.time(limit, size), lambda: pair.busway.time(case, size), samples
    )


def speed_up(name: str, size: int, times: Times, target: float) -> tuple[str, bool]:
    rates = f"{rate(size, times.busway)} against {rate(size, times.plain)}"
    measured = f"{rates}: {times.speed_up:.2f}× ±{times.spread:.0%}"
    return f"{name} | {measured} | {target:.3g}×", times.speed_up >= target


def share(
    name: str, size: int, times: Times, plain: float, of: str, target: float
) -> tuple[str, bool]:
    rates = f"{rate(size, times.busway)} against {rate(size, plain)}"
    measured = f"{rates}: {times.speed_up:.0%} ±{times.spread:.0%} of {of}"
    return f"{name} | {measured} | {target:.0%}", times.speed_up >= target


def mapped_files() -> Rows:
    with tempfile.NamedTemporaryFile() as file:
        with open(file.name, "wb") as writer:
            writer.writelines([os.urandom(16 * MIB)] * 64)
            os.fsync(writer)
        # A descriptor that is open for writing would keep busway from taking a lease.
        file.file.close()
        time.sleep(0.3)
        with workload(1, file.name) as pair:
            for mapping in ("shared", "private") * 3:
                pair.busway.time(mapping, 1024 * MIB)
            for name, mapping, options in (
                ("back to back", "shared", ""),
                ("each awaited", "shared", ",waits"),
                ("back to back, private mapping", "private", ""),
                ("back to back, no lease", "shared", ",writer"),
            ):
                for size in (256 * KIB, MIB, 4 * MIB, 32 * MIB, 1024 * MIB):
                    run = f"run={max(1, 64 * MIB // size)}{options}"
                    plain = pair.plain.time(f"direct-{mapping},{run}", size)
                    times = against(pair, f"direct-pinned,{run}", f"{mapping},{run}", size)
                    work = f"mapped file, 1 core, {name}, {size_name(size)}"
                    yield share(work, size, times, plain, "pinned", 0.9)


def allocations() -> Rows:
    for cores in (len(CORES), 2, 1):
        with workload(cores) as pair:
            for case, size in (
                ("allocate", 8 * MIB),
                ("allocate", 256 * MIB),
                *([("allocate", 2048 * MIB)] if cores > 2 else []),
                ("allocate,free", 256 * MIB),
            ):
                times = pair.compare(case, size, 3 if size > 256 * MIB else 5)
                function = "cuMemFreeHost" if "free" in case else "cuMemHostAlloc"
                has_target = case == "allocate" and size >= 256 * MIB and cores > 2
                work = f"{function}, cores: {cores}, {size_name(size)}"
                yield speed_up(work, size, times, 3 if has_target else NEVER_SLOWER)


def strided() -> Rows:
    size = 128 * MIB
    with workload(len(CORES)) as pair:
        pair.busway.time("up,repeats=4", size)
        for width, height in ((64, 1), (1024, 1), (1100, 1), (16388, 1), (1024, 256), (4100, 100)):
            for way in ("up", "down"):
                case = f"{way},width={width},height={height}"
                moved = (size if width > 64 else 32 * MIB) // (width * height) * width * height
                plain = pair.plain.time(f"direct-{case}", moved)
                times = against(pair, way, case, moved)
                work = f"{'3D' if height > 1 else '2D'} {way}, rows of {width} B"
                target = 0.8 if width >= KIB else times.plain / plain
                yield share(work, moved, times, plain, "a flat copy", target)


def runs() -> Rows:
    for cores in (len(CORES), 4, 2):
        with workload(cores) as pair:
            pair.busway.time("up,run=100", 2 * MIB)
            for name, options, target in (
                ("H2D", "up", 2 if cores > 2 else NEVER_SLOWER),
                ("H2D, each awaited", "up,waits", NEVER_SLOWER),
                ("H2D from cache", "up,cached", NEVER_SLOWER),
                ("D2H", "down", NEVER_SLOWER),
                ("D2H into cache", "down,cached", NEVER_SLOWER),
            ):
                for size in (256 * KIB, 512 * KIB, 864 * KIB, 2 * MIB, 4 * MIB):
                    times = pair.compare(f"{options},run={max(16, 16 * MIB // size)}", size)
                    work = f"run, cores: {cores}, {name}, {size_name(size)}"
                    yield speed_up(work, size, times, target)
            for count in (2, 3, 4, 8):
                times = pair.compare(f"up,paused,repeats=3,run={count}", 256 * KIB, 45)
                work = f"run, cores: {cores}, only {count} H2D copies of 256 KiB"
                yield speed_up(work, 256 * KIB, times, NEVER_SLOWER)


def openmp() -> Rows:
    for cores in (2, 4, len(CORES)):
        with workload(cores) as pair:
            pair.busway.time("up,run=8", 32 * MIB)
            for way in ("up", "down"):
                for size, count in ((256 * KIB, 16), (2 * MIB, 1), (8 * MIB, 1), (32 * MIB, 1)):
                    times = pair.compare(f"{way},openmp,repeats=5,run={count}", size, 11)
                    work = f"after an OpenMP region, cores: {cores}, {way}, {size_name(size)}"
                    yield speed_up(work, size, times, NEVER_SLOWER)


if __name__ == "__main__":
    suites = (mapped_files, allocations, strided, runs, openmp)
    sys.exit(run_suites(__doc__, {suite.__name__: suite for suite in suites}))
