"""PyTorch: the GPU uploads a batch, then computes on it, and never does both at once."""

import torch
from variants import run

batch = torch.ones(2, 4096, 4096).pin_memory()
buffers = [torch.empty_like(batch, device="cuda") for _ in range(2)]
weights = torch.rand(4096, 4096, device="cuda")


def slow(steps: int) -> None:
    for _ in range(steps):
        buffers[0].copy_(batch, non_blocking=True)  # found here
        buffers[0] @ weights


def fixed(steps: int) -> None:
    copier, computer = torch.cuda.Stream(), torch.cuda.current_stream()
    is_free = [torch.cuda.Event() for _ in buffers]
    for step in range(steps):
        copier.wait_event(is_free[step % 2])
        with torch.cuda.stream(copier):
            buffers[step % 2].copy_(batch, non_blocking=True)
        computer.wait_stream(copier)
        buffers[step % 2] @ weights
        is_free[step % 2].record()


run(slow, fixed, 150, torch.cuda.synchronize)
