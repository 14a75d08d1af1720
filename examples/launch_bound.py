"""PyTorch: each kernel takes less time than its launch."""

from functools import cache

import torch
from variants import run

batch = torch.rand(128, 256, device="cuda")
layers = torch.rand(50, 256, 256, device="cuda").div(128).unbind()


def forward(values: torch.Tensor) -> torch.Tensor:
    for weights in layers:
        values = (values @ weights).tanh()  # found here
    return values


def slow(steps: int) -> None:
    for _ in range(steps):
        forward(batch)


@cache
def captured() -> torch.cuda.CUDAGraph:
    forward(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward(batch)
    return graph


def fixed(steps: int) -> None:
    for _ in range(steps):
        captured().replay()


run(slow, fixed, 400, torch.cuda.synchronize)
