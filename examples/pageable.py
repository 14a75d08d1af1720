"""PyTorch: each batch is uploaded from pageable memory."""

import torch
from variants import run

batch = torch.ones(4096, 4096)
pinned_batch = batch.pin_memory()
weights = torch.rand(4096, 4096, device="cuda")


def slow(steps: int) -> None:
    for _ in range(steps):
        on_gpu = batch.cuda()  # found here
        on_gpu @ weights


def fixed(steps: int) -> None:
    for _ in range(steps):
        on_gpu = pinned_batch.cuda()
        on_gpu @ weights


run(slow, fixed, 200, torch.cuda.synchronize)
