"""Runs one workload: `python3 -m workloads NAME serve|record [ADVICE]`.

It follows the protocol of harness.py. The first answer comes once it is ready, and is zero if it
cannot take the advice. To be recorded, it starts only at the next line, and ends by itself.
"""

import importlib
import sys
import tempfile
import time
from pathlib import Path

from . import held_out, tuning
from .common import Advice, Work

SETTLING_SECONDS = 2.0
TIMED_SECONDS = 1.5
RECORDED_SECONDS = 4.0


def seconds_each(work: Work, duration: float) -> float:
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < duration:
        work()
        count += 1
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def main(name: str, mode: str, line: str = "") -> None:
    workload, advice = (tuning.WORKLOADS | held_out.WORKLOADS)[name], Advice(line)
    # Libraries print too.
    answers, sys.stdout = sys.stdout, sys.stderr

    def answer(seconds: float) -> None:
        input()
        print(seconds, file=answers, flush=True)

    with tempfile.TemporaryDirectory() as folder:
        if mode == "record":
            importlib.import_module("jax" if name == "jax" else "torch")
            answer(1)
            input()
            work = workload(advice, Path(folder))
            work()
            print(seconds_each(work, RECORDED_SECONDS), file=answers, flush=True)
            return
        work = workload(advice, Path(folder))
        # CUDA graphs are recorded in the second and third runs.
        warm_ups = 3 if "reduce-overhead" in line or "static" in line else 1
        for _ in range(warm_ups if advice.is_applied else 0):
            work()
        answer(float(advice.is_applied))
        for _ in sys.stdin:
            # A DataLoader's workers have filled its queue since the last turn.
            if name == "resnet":
                seconds_each(work, SETTLING_SECONDS)
            print(seconds_each(work, TIMED_SECONDS), file=answers, flush=True)


main(*sys.argv[1:])
