"""The PyTorch programs that `record.py` runs, by name. Each prints its result as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch


def take_turns(work: Callable[[], object]) -> None:
    """Times `work` for each line of input, which names the core to run on."""
    for core in sys.stdin:
        os.sched_setaffinity(0, [int(core)])
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        print(time.perf_counter() - started, flush=True)


def launches() -> None:
    """A launch-bound loop, with a copy after every hundredth kernel."""
    values, small = torch.zeros(1024, device="cuda"), torch.zeros(1024)

    def work() -> None:
        for _ in range(20):
            for _ in range(100):
                values.add_(1)
            values.copy_(small)

    take_turns(work)


def resnet() -> None:
    import torchvision

    model = torchvision.models.resnet50().cuda().eval()
    batch = torch.rand(128, 3, 224, 224).pin_memory()
    with torch.inference_mode():
        take_turns(lambda: model(batch.cuda(non_blocking=True)).argmax(1).cpu())


def copies(mebibytes: int) -> None:
    """Bound by pageable copies of one size, 256 MiB each way, into pages already touched."""
    on_host = torch.rand(256 // mebibytes, mebibytes << 18)
    on_gpu = on_host.cuda()

    def work() -> None:
        for host, gpu in zip(on_host, on_gpu, strict=True):
            gpu.copy_(host)
        for host, gpu in zip(on_host, on_gpu, strict=True):
            host.copy_(gpu)

    take_turns(work)


def refilled() -> None:
    """A pinned buffer that a busy stream fills anew for each of 50 uploads, and then wipes."""
    pinned, values = torch.zeros(4 << 20).pin_memory(), torch.zeros(4 << 20, device="cuda")
    busy = torch.rand(4096, 4096, device="cuda")
    for step in range(50):
        busy @ busy
        pinned.copy_(values.fill_(step + 1), non_blocking=True)
        values.copy_(pinned, non_blocking=True)
        pinned.copy_(values.zero_(), non_blocking=True)
    torch.cuda.synchronize()


def mixed() -> None:
    """Training, with copies of every kind."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 32, 3), torch.nn.Flatten(), torch.nn.Linear(28800, 9)
    )
    optimizer = torch.optim.Adam(model.cuda().parameters())
    for step in range(1, 40):
        batch = torch.rand(step, 3, 32, 32)
        on_gpu = (batch.pin_memory() if step % 2 else batch).cuda(non_blocking=True).clone()
        model(on_gpu).square().mean().backward()
        optimizer.step()
        on_gpu.cpu(), on_gpu.sum().item()
    torch.cuda.synchronize()


def ten_million(launched: int) -> list[float]:
    """Resident MiB after each million kernels. Per thousand, a graph runs all but `launched`."""
    values, graph = torch.zeros(1024, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(1000 - launched):
            values.add_(1)
    resident = []
    for _ in range(10):
        for _ in range(1000):
            graph.replay()
            for _ in range(launched):
                values.add_(1)
            values[0].item()
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    return resident


def main() -> None:
    """Takes the program's name and then, to run it under torch.profiler, a file for the trace."""
    programs: dict[str, Callable[[], object]] = {
        program.__name__: program for program in (launches, resnet, refilled, mixed)
    }
    programs |= {f"ten_million_{count}": partial(ten_million, count) for count in (0, 100)}
    programs |= {f"copies_{size}": partial(copies, size) for size in (1, 16, 256)}
    name, *trace = sys.argv[1:]
    if trace:
        with torch.profiler.profile() as profile:
            result = programs[name]()
        if trace != ["-"]:
            profile.export_chrome_trace(trace[0])
    else:
        result = programs[name]()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
