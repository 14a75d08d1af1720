"""Times an example's slow variant or, given the argument `fixed`, its fixed one."""

import sys
import time
from collections.abc import Callable

Loop = Callable[[int], object]


def run(slow: Loop, fixed: Loop, steps: int, wait: Callable[[], object]) -> None:
    loop = fixed if sys.argv[1:] == ["fixed"] else slow
    loop(2)
    wait()
    started = time.perf_counter()
    loop(steps)
    wait()
    print(f"{time.perf_counter() - started:.4f} s")
