"""Compares `busway bench all` with its targets.

Run it from the GPU bundle: `python3 benchmarks/experiments.py`.
It prints Markdown, and exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import time

from harness import BIN, Rows, run_suites

# The most that the pipeline may take, as a multiple of resident data's time.
TARGETS = {4096: 1.8, 8192: 1.2}


def experiments() -> Rows:
    started = time.perf_counter()
    printed = subprocess.check_output([BIN / "busway", "bench", "all", "--format", "json"])
    seconds = time.perf_counter() - started
    yield f"time for `bench all` | {seconds:.0f} s | 120 s", seconds <= 120
    gains = {row["size"]: row["gains"] for row in json.loads(printed)["matmul"]["products"]}
    for size, target in TARGETS.items():
        ours, pinned = (gains[size][name]["over_resident"] for name in ("pipeline", "pinned"))
        yield (
            f"`Pipeline` over resident, {size}² | {ours:.2f}×; pinned {pinned:.2f}× | {target}×",
            ours <= target and ours < pinned,
        )


if __name__ == "__main__":
    sys.exit(run_suites(__doc__, {"all": experiments}))
