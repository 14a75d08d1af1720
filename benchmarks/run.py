"""Times unmodified programs with and without `busway run`, and compares each with its target.

Run it from the GPU bundle: `python3 benchmarks/run.py [SUITE...]`. It prints Markdown, and exits
with 1 if a target is missed. The targets are for a PCIe 5.0 x16 link.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import BIN, BUSWAY, Times, in_one_process, side_by_side, take_turns

KIB, MIB = 1 << 10, 1 << 20
LARGE = 256 * MIB
NEVER_SLOWER = 1 / 1.03
HERE = Path(__file__).resolve().parent
DRIVER = [str(BIN / "driver_copies")]
FRAMEWORKS = [sys.executable, str(HERE / "frameworks.py")]


@dataclass(frozen=True)
class Row:
    work: str
    times: Times
    # The minimum speed-up or, given a limit, the minimum share of that bandwidth.
    target: float
    size: int | None = None
    limit_gb_per_s: float | None = None

    @property
    def score(self) -> float:
        if self.limit_gb_per_s and self.size:
            return self.size / self.times.busway / 1e9 / self.limit_gb_per_s
        return self.times.speed_up

    def figure(self, seconds: float) -> str:
        return f"{self.size / seconds / 1e9:.1f} GB/s" if self.size else f"{seconds * 1e3:.1f} ms"

    def __str__(self) -> str:
        result, target = f"{self.times.speed_up:.2f}×", f"{self.target:.3g}×"
        if self.limit_gb_per_s:
            result += f", {self.score:.0%} of {self.limit_gb_per_s:.1f} GB/s"
            target = f"{self.target:.0%}"
        cells = [self.work, self.figure(self.times.plain), self.figure(self.times.busway), result]
        cells += [
            f"±{self.times.spread:.0%}",
            target + ("" if self.score >= self.target else " missed"),
        ]
        return f"| {' | '.join(cells)} |"


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def link(_: Path) -> Iterator[Row]:
    with side_by_side(DRIVER) as pair:

        def rate(case: str) -> float:
            return LARGE / statistics.median(pair.plain.time(case, LARGE) for _ in range(15)) / 1e9

        pair.compare("up", LARGE, 2)
        host = rate("host-copy")
        limits = {"up": min(rate("pinned-up"), host), "down": min(rate("pinned-down"), host)}
        clearing = rate("clear-pages")
        print(
            f"all threads copy {host:.1f} GB/s, and clear new pages at {clearing:.1f}",
            file=sys.stderr,
        )
        for size in (LARGE, 1024 * MIB):
            for case, name in (("up", "upload"), ("down", "download, touched pages")):
                yield Row(
                    f"{name}, {size_name(size)}", pair.compare(case, size), 0.9, size, limits[case]
                )
        yield Row(
            "download, fresh pages, 256 MiB",
            pair.compare("fresh-down", LARGE),
            0.7,
            LARGE,
            limits["down"],
        )
        for size, target in ((16 * MIB, 4), (4 * MIB, 2.5)):
            yield Row(
                f"upload after a pause, {size_name(size)}",
                pair.compare("paused-up", size, 21),
                target,
                size,
            )


def pytorch(_: Path) -> Iterator[Row]:
    with side_by_side([*FRAMEWORKS, "torch"]) as pair:
        yield Row("PyTorch `.cuda()`, 256 MiB", pair.compare("cuda"), 7, LARGE)
        yield Row("PyTorch `.cpu()`, 256 MiB", pair.compare("cpu"), 15, LARGE)
        for way in ("up", "down"):
            times = pair.compare(f"busy-{way}", samples=21)
            yield Row(f"PyTorch, {way} after a parallel operation, 32 MiB", times, 2, 32 * MIB)
        yield Row("`(a.cuda() @ b.cuda()).cpu()`, 4096²", pair.compare("matmul"), 7)
        yield Row(
            "PyTorch, 10,000 small launches", pair.compare("launches", samples=15), NEVER_SLOWER
        )


def arrays(_: Path) -> Iterator[Row]:
    with side_by_side([*FRAMEWORKS, "cupy"]) as cupy, side_by_side([*FRAMEWORKS, "jax"]) as jax:
        jax.compare("device_put", samples=2)
        for case in ("asarray", "get"):
            yield Row(f"CuPy `{case}`, 256 MiB", cupy.compare(case), 4, LARGE)
        for case in ("device_put", "device_get"):
            yield Row(f"JAX `{case}`, 256 MiB", jax.compare(case), 4, LARGE)


def loading(scratch: Path) -> Iterator[Row]:
    subprocess.run([*FRAMEWORKS, "save_model", scratch], check=True)
    with side_by_side([*FRAMEWORKS, "loading", str(scratch)]) as pair:
        yield Row(
            "transformers `from_pretrained`, 4 GB", pair.compare("from_pretrained", samples=5), 5
        )
        yield Row("safetensors `load_file`, 4 GB", pair.compare("load_file", samples=5), 4)


def cudart_program(scratch: Path) -> str:
    program = scratch / "cudart_copies"
    if not program.exists():
        subprocess.run(
            ["nvcc", "-O2", "-cudart=static", HERE / "cudart_copies.cpp", "-o", program], check=True
        )
    return str(program)


def native(scratch: Path) -> Iterator[Row]:
    for name, program in (
        ("C++, static runtime", cudart_program(scratch)),
        ("cudarc", str(BIN / "cudarc_copies")),
    ):
        with side_by_side([program]) as pair:
            yield Row(f"{name}, upload, 256 MiB", pair.compare("up", LARGE), 5, LARGE)
            yield Row(f"{name}, download, 256 MiB", pair.compare("down", LARGE), 3, LARGE)


def sizes(_: Path) -> Iterator[Row]:
    """The worst of every size and direction, for each number of cores."""
    allowed = sorted(os.sched_getaffinity(0))
    all_sizes = [4 * KIB, 256 * KIB, *(count * MIB for count in (1, 2, 3, 4, 8, 32))]

    def samples(size: int) -> int:
        return 101 if size <= 4 * MIB else 41

    for count in (count for count in (1, 2, 4, 16) if count <= len(allowed)):
        with in_one_process(DRIVER, allowed[-count:]) as pair:
            rows = [
                Row(
                    f"cores: {count}, {case}, {size_name(size)}",
                    pair.compare(case, size, samples(size)),
                    NEVER_SLOWER,
                    size,
                )
                for size in all_sizes
                for case in ("up", "down", "fresh-down")
            ]
        print(*rows, sep="\n", file=sys.stderr)
        yield min(rows, key=lambda row: row.score)


def whole_programs(scratch: Path) -> Iterator[Row]:
    def wall_time(command: list[str]) -> Callable[[], float]:
        def run() -> float:
            started = time.perf_counter()
            subprocess.run(command, check=True)
            return time.perf_counter() - started

        return run

    program = cudart_program(scratch)
    with side_by_side([*DRIVER, str(LARGE)], count=4) as pair:
        for case, size in (("up", 4 * MIB), ("up", LARGE), ("down", LARGE)):
            yield Row(
                f"four processes: {case}, {size_name(size)}",
                pair.compare(case, size),
                NEVER_SLOWER,
                4 * size,
            )
        # The idle processes keep the driver started, as on a server; that steadies start-up times.
        for size in (2 * MIB, 32 * MIB):
            command = [program, str(size)]
            times = take_turns(wall_time(command), wall_time([*BUSWAY, *command]), 25)
            yield Row(f"a whole program with one upload of {size_name(size)}", times, NEVER_SLOWER)


# Loading comes last: the kernel writes its model to disk for a while afterwards.
SUITES = {
    suite.__name__: suite
    for suite in (link, native, sizes, whole_programs, pytorch, arrays, loading)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    print("| work | plain | `busway run` | speed-up | spread | target |")
    print("| --- | --- | --- | --- | --- | --- |")
    has_missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            for row in SUITES[name](Path(scratch)):
                print(row, flush=True)
                has_missed |= row.score < row.target
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
