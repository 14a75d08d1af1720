"""PyTorch: a DataLoader without workers makes each batch while the GPU waits."""

from itertools import islice

import numpy
import torch
from torch.utils.data import DataLoader
from variants import run


class Noise:
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> object:
        return numpy.random.default_rng(index).normal(size=12_000)[:64].astype("f")  # found here


without_workers = DataLoader(Noise(), 64)
with_workers = DataLoader(Noise(), 64, num_workers=8, persistent_workers=True)
weights = torch.rand(4096, 4096, device="cuda")


def compute(batch: torch.Tensor) -> None:
    batch.cuda(non_blocking=True).repeat(64, 64) @ weights


def slow(steps: int) -> None:
    for batch in islice(without_workers, steps):
        compute(batch)


def fixed(steps: int) -> None:
    for batch in islice(with_workers, steps):
        compute(batch)


run(slow, fixed, 500, torch.cuda.synchronize)
