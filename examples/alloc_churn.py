"""JAX: with its pool turned off, every array is allocated and freed by the driver."""

import os
import sys

import jax
from variants import run

if sys.argv[1:] != ["fixed"]:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"


def update(values: jax.Array) -> jax.Array:
    return jax.numpy.sin(values) + 1


step, start = jax.jit(update), jax.numpy.ones(1 << 28)


def loop(steps: int) -> None:
    values = start
    for _ in range(steps):
        values = step(values)  # found here
    values.block_until_ready()


run(loop, loop, 1000, lambda: None)
