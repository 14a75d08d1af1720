"""PyTorch: a table that never changes is uploaded at every step. Record it with `--contents`."""

import torch
from variants import run

table = torch.rand(4096, 4096)
batch = torch.rand(4096, 4096, device="cuda")


def slow(steps: int) -> None:
    for _ in range(steps):
        batch @ table.cuda()  # found here


def fixed(steps: int) -> None:
    table_on_gpu = table.cuda()
    for _ in range(steps):
        batch @ table_on_gpu


run(slow, fixed, 200, torch.cuda.synchronize)
