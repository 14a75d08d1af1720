"""Trains in four ways with forked DataLoader workers, and prints every loss and output exactly."""

import faulthandler
import os
import zlib

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, WIDTH, STEPS = 1024, 2048, 6


def train(mode):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(BATCH * STEPS, WIDTH))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = model
    if mode == "graphed":
        forward = torch.cuda.make_graphed_callables(model, (torch.zeros(BATCH, WIDTH).cuda(),))
    if mode == "compiled":
        forward = torch.compile(model, mode="reduce-overhead")
    loader = DataLoader(
        data, BATCH, num_workers=2, multiprocessing_context="fork", pin_memory=mode == "pinned"
    )
    # Each epoch forks anew, after copies have been made.
    for _ in range(2):
        for (batch,) in loader:
            batch = batch.cuda(non_blocking=True)
            optimizer.zero_grad()
            output = forward(batch)
            loss = nn.functional.mse_loss(output, batch)
            checksum = zlib.crc32(output.detach().cpu().numpy())
            loss.backward()
            optimizer.step()
            print(mode, loss.item().hex(), checksum)


# A hang then shows its place.
faulthandler.dump_traceback_later(120, exit=True)
torch.use_deterministic_algorithms(True)
for mode in ("eager", "pinned", "graphed", "compiled"):
    train(mode)
