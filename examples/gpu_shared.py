"""PyTorch: each request waits while another process has the GPU. No line is at fault."""

import os
import subprocess
import sys
from functools import cache

import torch
from variants import run

NEIGHBOUR = """
import select, sys, torch
values = torch.rand(8192, 8192, device="cuda")
print((values @ values).sum().item(), flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    (values @ values).sum().item()
"""

weights = torch.rand(2048, 2048, device="cuda")


@cache
def neighbour() -> subprocess.Popen[bytes]:
    """It is not recorded, and ends when this process does."""
    unrecorded = {name: value for name, value in os.environ.items() if "INJECTION" not in name}
    command, pipe = [sys.executable, "-c", NEIGHBOUR], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=unrecorded)
    assert process.stdout and process.stdout.readline()
    return process


def serve(steps: int) -> None:
    for _ in range(steps):
        weights @ weights
        torch.cuda.synchronize()


def slow(steps: int) -> None:
    neighbour()
    serve(steps)


run(slow, serve, 1000, torch.cuda.synchronize)
