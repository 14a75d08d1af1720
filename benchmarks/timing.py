"""Measures GPU work within one PyTorch process."""

import gc
import statistics
import time
from collections.abc import Callable

import torch

# After a parallel operation, PyTorch's threads spin on every core for some milliseconds.
PAUSE = 0.03
Work = Callable[[], object]


def seconds(work: Work, pause: float = PAUSE) -> float:
    """Until the whole GPU is idle, and with the result freed."""
    torch.cuda.synchronize()
    time.sleep(pause)
    started = time.perf_counter()
    result = work()
    getattr(result, "block_until_ready", torch.cuda.synchronize)()
    del result
    return time.perf_counter() - started


def in_turns(works: dict[str, Work], turns: int = 7, pause: float = PAUSE) -> dict[str, float]:
    """The median seconds of each, after one turn to warm up."""
    rounds = [
        {name: seconds(work, pause) for name, work in works.items()} for _ in range(turns + 1)
    ]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in works}


def peak_vram(work: Work) -> int:
    """The most bytes that PyTorch's allocator reserves during the work, gaps included."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work()
    return int(torch.cuda.max_memory_reserved())
