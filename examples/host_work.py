"""PyTorch: the GPU waits while the host fetches each batch."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
from variants import run

stored = torch.ones(64, 4096).pin_memory()
weights = torch.rand(4096, 4096, device="cuda")


def fetch(_step: int) -> torch.Tensor:
    """Simulates a read from slow storage."""
    time.sleep(0.008)  # found here
    return stored


def compute(batch: torch.Tensor) -> None:
    on_gpu = batch.cuda(non_blocking=True)
    on_gpu.repeat(64, 1) @ weights


def slow(steps: int) -> None:
    for step in range(steps):
        compute(fetch(step))


def fixed(steps: int) -> None:
    with ThreadPoolExecutor(8) as readers:
        for batch in readers.map(fetch, range(steps)):
            compute(batch)


run(slow, fixed, 500, torch.cuda.synchronize)
