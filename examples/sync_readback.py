"""PyTorch: the loss is read back after every step."""

import torch
from variants import run

batch = torch.rand(1024, 1024, device="cuda")
weights = torch.rand(1024, 1024, device="cuda")


def slow(steps: int) -> float:
    total = 0.0
    for _ in range(steps):
        loss = (batch @ weights).mean()
        total += loss.item()  # found here
    return total


def fixed(steps: int) -> float:
    total = torch.zeros((), device="cuda")
    for _ in range(steps):
        loss = (batch @ weights).mean()
        total += loss
    return float(total)


run(slow, fixed, 4000, torch.cuda.synchronize)
