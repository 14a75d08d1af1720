"""PyTorch: each step sums gradients across two GPUs, and only then computes.

On a machine with one GPU, the two ranks share it.
"""

import os
import tempfile

import torch
from torch import distributed
from variants import run


def train(rank: int, rendezvous_file: str) -> None:
    if torch.cuda.device_count() == 1:
        # NCCL refuses two ranks on a GPU, unless they claim to be on different hosts.
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed.init_process_group("nccl", f"file://{rendezvous_file}", rank=rank, world_size=2)
    gradients, weights = torch.zeros(1 << 20, device="cuda"), torch.rand(8192, 8192, device="cuda")

    def slow(steps: int) -> None:
        for _ in range(steps):
            distributed.all_reduce(gradients)  # found here
            weights @ weights

    def fixed(steps: int) -> None:
        for _ in range(steps):
            exchange = distributed.all_reduce(gradients, async_op=True)
            weights @ weights
            exchange.wait()

    run(slow, fixed, 20, torch.cuda.synchronize)
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"{folder}/ranks",), nprocs=2)
