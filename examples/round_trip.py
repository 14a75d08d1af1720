"""PyTorch: two stages hand a result over through the host. Record it with `--contents`."""

import torch
from variants import run

weights = torch.rand(4096, 4096, device="cuda")
handed_over = torch.zeros(4096, 4096)


def first_stage() -> torch.Tensor:
    return torch.rand_like(weights) @ weights


def slow(steps: int) -> None:
    for _ in range(steps):
        handed_over.copy_(first_stage()).cuda() @ weights  # found here


def fixed(steps: int) -> None:
    for _ in range(steps):
        first_stage() @ weights


run(slow, fixed, 100, torch.cuda.synchronize)
