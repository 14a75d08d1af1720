"""Times `busway report` beside HolisticTraceAnalysis, end to end, on a Kineto trace.

The peer is timed if this Python can import it.
Target: 20 times as fast, in a quarter of the memory.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=".")
analysis.get_temporal_breakdown(visualize=False)
analysis.get_memory_bw_summary()
"""


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process, which GNU time reports."""
    with tempfile.NamedTemporaryFile("r") as peak:
        start = time.perf_counter()
        timed = ["time", "--format=%M", f"--output={peak.name}", *command]
        result = subprocess.run(timed, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if result.returncode:
            sys.exit(f"{command[0]} failed:\n{result.stderr}")
        return seconds, int(peak.read()) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--busway", default="target/release/busway")
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    tools = {"busway": [options.busway, "report"]}
    if importlib.util.find_spec("hta"):
        tools["HolisticTraceAnalysis"] = [sys.executable, "-c", PEER]
    for trace in options.traces:
        turns = [
            [measure([*command, str(trace.resolve())]) for command in tools.values()]
            for _ in range(options.samples)
        ]
        for name, samples in zip(tools, zip(*turns, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*samples, strict=True))
            print(f"{trace.name:40} {name:22} {seconds:8.3f} s {megabytes:8.0f} MB", flush=True)


if __name__ == "__main__":
    main()
