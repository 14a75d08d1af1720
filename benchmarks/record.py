"""Measures `busway record`: its overhead beside torch.profiler's, its counts, and its predictions.

The suites `contents` and `counters` are for those options. The latter needs `ncu` on PATH.

Run it from the GPU bundle: `python3 benchmarks/record.py [SUITE...]`.
It prints Markdown, and exits with 1 if a target is missed. `KEEP=DIR` keeps the recordings.
"""

import csv
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import BIN, Rows, run_suites, span_of

BUSWAY = str(BIN / "busway")
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
PROGRAM = [sys.executable, str(Path(__file__).resolve().with_name("recorded.py"))]
COUNTED = Path(__file__).resolve().with_name("counted.cu")

# The programs must have started CUDA by the end of this window.
WINDOW_S = 20

# What `--counters` collects on Hopper.
WAYS = [(memory, way) for memory in ("system", "device") for way in ("loaded", "stored")]
SECTORS = [
    f"lts__t_sectors_srcunit_tex_aperture_{memory}_op_{way}.sum"
    for memory in ("sysmem", "device")
    for way in ("read", "write")
]
OTHER_METRICS = [
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "gpu__time_duration.sum",
    "lts__t_requests_srcunit_tex_aperture_sysmem.sum",
    "lts__t_requests_srcunit_tex_aperture_device_op_read.sum",
    "lts__t_requests_srcunit_tex_aperture_device_op_read_lookup_hit.sum",
    "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, cwd=EXAMPLES
    ).stdout


def recorded(file: Path, *command: str | Path) -> str:
    """The command may start with options for `busway record`."""
    return output_of(BUSWAY, "record", "--quiet", "--force", "--save", file, *command)


def report(file: Path) -> Any:
    return json.loads(output_of(BUSWAY, "report", "--format", "json", file))


def in_turns(
    commands: dict[str, list[str]], copies: int, turns: int, warm_up_s: float = 0
) -> dict[str, list[float]]:
    """Each command's seconds at each turn, as the median of several processes.

    A host's speed drifts by more than the overhead. So all run at once, and take turns on one core.
    """
    core, warm_up, started = max(os.sched_getaffinity(0)), 5, time.perf_counter()

    def turn(process: subprocess.Popen[str]) -> float:
        assert process.stdin and process.stdout
        print(core, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    def start(command: list[str]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder
        )

    with tempfile.TemporaryDirectory() as folder:
        groups = [
            {name: start(command) for name, command in commands.items()} for _ in range(copies)
        ]

        def one_round() -> list[dict[str, float]]:
            return [{name: turn(process) for name, process in group.items()} for group in groups]

        while time.perf_counter() - started < warm_up_s:
            one_round()
        rounds = [one_round() for _ in range(warm_up + turns)]
        for group in groups:
            for process in group.values():
                process.terminate()
                process.communicate()
    return {
        name: [statistics.median(group[name] for group in each) for each in rounds[warm_up:]]
        for name in commands
    }


def added(times: list[float], plain: list[float]) -> list[float]:
    """The quartiles of the share that each turn adds to the plain one's time."""
    return statistics.quantiles(own / alone - 1 for own, alone in zip(times, plain, strict=True))


def overhead(_folder: Path) -> Rows:
    for name, copies, limit in (("launches", 3, 0.08), ("resnet", 1, 0.01)):
        program = [*PROGRAM, name]
        record = [BUSWAY, "record", "--quiet"]
        commands = {
            "plain": program,
            "ours": [*record, "--", *program],
            "no stacks": [*record, "--no-stacks", "--", *program],
            "paused": [*record, f"--duration={WINDOW_S}s", "--every=1h", "--", *program],
            "peer": [*program, "-"],
        }
        plain, *others = in_turns(commands, copies, 60, WINDOW_S + 3).values()
        (low, ours, high), *medians = (added(side, plain) for side in others)
        bare, paused, peer = (quartiles[1] for quartiles in medians)
        yield (
            f"overhead, {name} ({statistics.median(plain) * 1e3:.1f} ms) | {ours:.1%} "
            f"(quartiles {low:.1%} and {high:.1%}); torch.profiler {peer:.1%} | {limit:.0%}",
            ours <= limit,
        )
        yield f"sampling's part | {ours - bare:.1%} | 2%", ours - bare <= 0.02
        mean = paused + (ours - paused) / 100
        cells = f"{paused:.1%} between windows, so {mean:.1%} if they take a hundredth"
        yield f"with `--every` | {cells} | 1%", mean <= 0.01


def memory(folder: Path) -> Rows:
    file = folder / "ten_million.busway"
    for launched, name in ((0, "all in graphs"), (100, "a tenth launched beside graphs")):
        first, *_, last = json.loads(recorded(file, *PROGRAM, f"ten_million_{launched}"))
        kernels, size = report(file)["devices"][0]["kernel_count"], file.stat().st_size
        file.unlink()
        yield (
            f"memory from one million kernels to ten, {name} | {first:.0f} to {last:.0f} MiB; "
            f"{kernels:,} recorded, in {size / kernels:.1f} bytes each | flat",
            last - first < 16 and kernels >= 10_000_000,
        )


def counts(folder: Path) -> Rows:
    def totals(file: Path) -> dict[str, object]:
        device = report(file)["devices"][0]
        copies = {kind: (of["count"], of["bytes"]) for kind, of in device["copies"].items()}
        return {"kernels": device["kernel_count"], "memsets": device["memset_count"], **copies}

    recorded(folder / "mixed.busway", *PROGRAM, "mixed")
    output_of(*PROGRAM, "mixed", folder / "mixed.json")
    ours, theirs = totals(folder / "mixed.busway"), totals(folder / "mixed.json")
    for key in sorted(ours | theirs):
        yield (
            f"{key} | {ours.get(key)} | torch.profiler's {theirs.get(key)}",
            ours.get(key) == theirs.get(key),
        )


def command_for(source: Path, folder: Path) -> list[str | Path]:
    if source.suffix == ".py":
        return [sys.executable, source.name]
    built = folder / source.stem
    output_of("nvcc", "-O2", "-g", "-arch=native", "-o", built, os.path.relpath(source, EXAMPLES))
    return [built]


def contents(folder: Path) -> Rows:
    for mebibytes in (1, 16, 256):
        program = [*PROGRAM, f"copies_{mebibytes}"]
        ours = [BUSWAY, "record", "--quiet", "--contents", "--", *program]
        plain, hashed = in_turns({"plain": program, "ours": ours}, 1, 30).values()
        low, middle, high = added(hashed, plain)
        yield (
            f"--contents, pageable copies of {mebibytes} MiB at "
            f"{(512 << 20) / statistics.median(plain) / 1e9:.1f} GB/s "
            f"| {middle:.1%} (quartiles {low:.1%} and {high:.1%}) | 25%",
            middle <= 0.25,
        )
    recorded(folder / "refilled.busway", "--contents", *PROGRAM, "refilled")
    answer = report(folder / "refilled.busway")
    waste = {found["id"]: found["evidence"] for found in answer["findings"]}
    expected = "Round trips: 839 MB went device-to-host (D2H) and then back to a GPU."
    yield (
        f"a pinned buffer that its stream rewrites | {answer['contents']}; "
        f"{waste.get('round-trip')} {waste.get('repeated-upload', '')} | {expected}",
        waste.get("round-trip") == expected and "repeated-upload" not in waste,
    )


def counters(folder: Path) -> Rows:
    def timed(run: Callable[[], str]) -> tuple[str, float]:
        started = time.perf_counter()
        return run(), time.perf_counter() - started

    command, file = command_for(COUNTED, folder), folder / "counted.busway"
    known = json.loads(output_of(*command))
    _, our_time = timed(partial(recorded, file, "--counters", *command))
    ncu = ["ncu", "--csv", "--print-units", "base", "--metrics", ",".join(SECTORS + OTHER_METRICS)]
    printed, their_time = timed(partial(output_of, *ncu, *command))
    rows = list(csv.DictReader(line for line in printed.splitlines() if line.startswith('"')))
    kernels = {kernel["name"]: kernel for kernel in report(file)["buffers"]["kernels"]}
    for name, sizes in known.items():
        for (memory, way), metric, size in zip(WAYS, SECTORS, sizes, strict=True):
            ours = kernels[name][memory][f"{way}_bytes"]
            theirs = 32 * sum(
                int(row["Metric Value"].replace(",", ""))
                for row in rows
                if (row["Kernel Name"].split("(")[0], row["Metric Name"]) == (name, metric)
            )
            yield (
                f"{name}, {memory} memory, {way} | {ours:,} bytes; Nsight Compute {theirs:,} "
                f"| {size:,}, within 2%",
                max(abs(ours - size), abs(ours - theirs)) <= 0.02 * max(sizes),
            )
    yield (
        f"wall time | {our_time:.1f} s; Nsight Compute {their_time:.1f} s | half",
        our_time <= their_time / 2,
    )


def examples(folder: Path) -> Rows:
    """`EXAMPLES` may name some, with spaces between."""
    errors, times = [], {}
    for source in sorted(set(EXAMPLES.glob("*.[pc][yu]")) - {EXAMPLES / "variants.py"}):
        if source.stem not in os.environ.get("EXAMPLES", source.stem).split():
            continue
        command, finding = command_for(source, folder), source.stem.replace("_", "-")
        files = [folder / f"{source.stem}{form}.busway" for form in ("", "_fixed")]
        options = re.findall(r"Record it with `(--\w+)`", source.read_text())
        recorded(files[0], *options, *command)
        recorded(files[1], *options, *command, "fixed")
        after = float(output_of(*command, "fixed").split()[0])
        reports = [report(file) for file in files]
        slow, fixed = (one["findings"] for one in reports)
        before = span_of(reports[0]) / 1e9
        lines = enumerate(source.read_text().splitlines(), 1)
        line = next((f"{source.name}:{at}" for at, text in lines if "found here" in text), "no")
        first: Any = slow[0] if slow else {"id": "none", "saving_ns": 0, "sites": []}
        site = next(iter(first["sites"]), "no line")
        predicted = before - first["saving_ns"] / 1e9
        errors.append(abs(predicted / after - 1))
        times[source.stem] = {"site": line, "after_s": after}
        yield (
            f"{source.name} | {first['id']} at {site}; from {before:.3f} s to {predicted:.3f} s "
            f"predicted, {after:.3f} s measured ({predicted / after - 1:+.0%}) "
            f"| {finding}, at that line",
            first["id"] == finding
            and site.startswith(f"{line} ")
            and all(
                5 * it["saving_ns"] < first["saving_ns"] for it in fixed if it["id"] == finding
            ),
        )
    (folder / "cases.json").write_text(json.dumps(times, indent=2) + "\n")
    median = statistics.median(errors)
    yield f"median error of those predictions | {median:.1%} | 10%", median <= 0.1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(os.environ.get("KEEP", temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        suites = (overhead, memory, counts, contents, counters, examples)
        sys.exit(run_suites(__doc__, {suite.__name__: partial(suite, folder) for suite in suites}))
