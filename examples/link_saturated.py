"""PyTorch: the same weights stream in at every step, at the full PCIe bandwidth."""

import torch
from variants import run

weights = torch.ones(8192, 8192).pin_memory()
buffers = [weights.cuda() for _ in range(2)]
batch = torch.rand(512, 8192, device="cuda")


def slow(steps: int) -> None:
    streams = [torch.cuda.Stream() for _ in buffers]
    for step in range(steps):
        with torch.cuda.stream(streams[step % 2]):
            buffers[step % 2].copy_(weights, non_blocking=True)  # found here
            batch @ buffers[step % 2]


def fixed(steps: int) -> None:
    for _ in range(steps):
        batch @ buffers[0]


run(slow, fixed, 200, torch.cuda.synchronize)
