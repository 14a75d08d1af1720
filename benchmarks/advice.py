"""Records ten programs, applies the advice that busway prints for each, and times the result.

It needs the libraries that `workloads` imports, and `llama-bench` as for llama.py.
Run it from the GPU bundle: `python3 benchmarks/advice.py [SUITE...]`.
It prints Markdown, and exits with 1 if a target is missed. `KEEP=DIR` keeps the recordings.
"""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import llama
from harness import BUSWAY, Processes, Rows, run_suites, span_of
from workloads import held_out, tuning

RUN = "busway run -- COMMAND"
FINDINGS_TRIED = 3
TURNS = 3
# A later finding's advice is better only if it gains this much more.
NOISE = 1.05


@dataclass
class Trial:
    """One line of advice. The seconds are those of a unit of work, at each turn."""

    finding: str
    line: str
    predicted: float
    seconds: list[float] = field(default_factory=list)


@dataclass
class Program:
    name: str
    report: Any
    recorded_seconds: float
    trials: list[Trial]
    seconds: list[float] = field(default_factory=list)

    def speed_up(self, trial: Trial) -> float:
        return statistics.median(self.seconds) / statistics.median(trial.seconds)


def trials_of(report: Any) -> list[Trial]:
    span, what_if, trials = span_of(report), report["what_if"], []
    under_run = what_if["unchanged"]["span_ns"] - what_if["run"]["span_ns"]
    for finding in report["findings"][:FINDINGS_TRIED]:
        for line in [fix["command"] for fix in finding["fixes"]] or ["none"]:
            saving = under_run if line == RUN else finding["saving_ns"]
            trials.append(Trial(finding["id"], line, span / (span - saving)))
    return trials


def workload(launcher: list[str], *arguments: str) -> Processes:
    return Processes([*launcher, sys.executable, "-m", "workloads", *arguments], 1)


def answer_of(process: Processes) -> float:
    """Zero if the process has failed, which must not end the others' turns."""
    try:
        return process.time("work")
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return 0


def record(names: Iterable[str], folder: Path) -> list[Program]:
    files = {name: str(folder / f"{name}.busway") for name in names}
    launcher = [BUSWAY[0], "record", "--quiet", "--force", "--save"]
    started = {name: workload([*launcher, files[name], "--"], name, "record") for name in files}
    for process in started.values():
        process.time("ready")
    programs = []
    for name, process in started.items():
        if not (seconds := answer_of(process)):
            continue
        process.finish()
        report = json.loads(llama.output_of([BUSWAY[0], "report", "--format=json", files[name]]))
        programs.append(Program(name, report, seconds, trials_of(report)))
    return programs


def measured(programs: list[Program]) -> Iterator[Program]:
    """All the variants warm up together, and then those of each program take turns."""

    def start(name: str, line: str) -> Processes:
        return workload(BUSWAY, name, "serve") if line == RUN else workload([], name, "serve", line)

    groups = [
        [(start(program.name, ""), program.seconds)]
        + [(start(program.name, trial.line), trial.seconds) for trial in program.trials]
        for program in programs
    ]
    applied = [[side for side in group if answer_of(side[0])] for group in groups]
    for program, sides in zip(programs, applied, strict=True):
        for process, seconds in sides * TURNS:
            seconds.append(process.time("work"))
        for process, _ in sides:
            process.finish()
        yield program


def llama_cpp() -> Program:
    report, options = llama.report_of(llama.MOE), [*llama.spilled(llama.MOE), "-n", "0"]

    def seconds(launcher: list[str], *more: str) -> list[float]:
        run = llama.bench(launcher, llama.MOE, [*options, "-p", str(llama.BATCH), *more])
        # The mean includes the batches that `busway run` spends on pinning, as its prediction does.
        return [statistics.mean(1 / rate for rate in run.rates[0])]

    program = Program("llama.cpp", report, 0, trials_of(report), seconds([]))
    for trial in program.trials:
        if trial.line == RUN:
            trial.seconds = seconds(BUSWAY)
        elif "--load-mode none" in trial.line:
            trial.seconds = seconds([], *llama.pinned_options())
    return program


def rows(program: Program) -> Rows:
    best = max((program.speed_up(trial) for trial in program.trials if trial.seconds), default=1)
    first = program.trials[0].finding if program.trials else None
    firsts = [trial for trial in program.trials if trial.finding == first and trial.seconds]
    is_best = any(program.speed_up(trial) * NOISE >= max(best, NOISE**2) for trial in firsts)
    yield f"{program.name} | `{first}` is first | its advice gains the most", is_best
    for trial in program.trials:
        result = f"{program.speed_up(trial):.2f}× measured" if trial.seconds else "not applied"
        yield (
            f"`{trial.finding}`: {trial.line} | {trial.predicted:.2f}× predicted, {result} |",
            True,
        )
    if program.recorded_seconds:
        added = program.recorded_seconds / statistics.median(program.seconds) - 1
        estimate = program.report["split"]["overhead_ns"] / span_of(program.report)
        yield f"recording it | adds {added:.0%}; {estimate:.0%} is taken out |", True


def suite(folder: Path, names: Collection[str], *others: Callable[[], Program]) -> Rows:
    errors = []
    for program in chain(measured(record(names, folder)), (other() for other in others)):
        yield from rows(program)
        first = next((trial for trial in program.trials[:1] if trial.seconds), None)
        errors.append(abs(first.predicted / program.speed_up(first) - 1) if first else 1.0)
    count = len(names) + len(others)
    yield f"programs that ran | {len(errors)} | {count}", len(errors) == count
    median = statistics.median(errors)
    yield f"median error of the first advice's speed-up | {median:.0%} | 15%", median <= 0.15


if __name__ == "__main__":
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1")
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as temporary:
        kept = Path(os.environ.get("KEEP", temporary)).resolve()
        kept.mkdir(parents=True, exist_ok=True)
        suites = {
            "tuning": partial(suite, kept, tuning.WORKLOADS, llama_cpp),
            "held-out": partial(suite, kept, held_out.WORKLOADS),
        }
        sys.exit(run_suites(__doc__, suites))
