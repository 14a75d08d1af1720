"""CuPy: a batch is uploaded row by row."""

import cupy
import numpy
from variants import run

rows = numpy.ones((1024, 64), numpy.float32)
batch = cupy.empty_like(rows)
weights = cupy.ones((4096, 4096), cupy.float32)


def compute() -> None:
    (batch.reshape(16, 4096).repeat(256, axis=0) @ weights).sum()
    cupy.cuda.Device().synchronize()


def slow(steps: int) -> None:
    for _ in range(steps):
        for index, row in enumerate(rows):
            batch[index].set(row)  # found here
        compute()


def fixed(steps: int) -> None:
    for _ in range(steps):
        batch.set(rows)
        compute()


run(slow, fixed, 30, cupy.cuda.Device().synchronize)
