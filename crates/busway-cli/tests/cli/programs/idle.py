"""Leaves the GPU idle in each of the ways that its arguments name, with a copy after each."""

import ctypes
import gc
import sys
import threading
import time

from torch.utils.data._utils.fetch import fetch

cuda = ctypes.CDLL("libcuda.so.1")
context, device = ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(ctypes.byref(device), ctypes.c_size_t(8))


def upload():
    cuda.cuMemcpyHtoD_v2(device, bytes(8), ctypes.c_size_t(8))
    cuda.cuCtxSynchronize()


def for_a_while(work):
    end = time.monotonic() + 0.4
    while time.monotonic() < end:
        work()


def add():
    return sum(range(100_000))  # computes


def compute():
    for_a_while(add)


def sleep():
    time.sleep(0.4)  # sleeps


def load():
    fetch(compute)


def collect():
    for_a_while(gc.collect)


def sleep_beside_collector():
    collector = threading.Thread(target=collect)
    collector.start()
    sleep(), sleep(), collector.join()


def import_loader():
    __import__("torch.utils.data._utils.slow")


def thread():
    def work():
        cuda.cuCtxSetCurrent(context)
        upload(), compute(), upload()

    worker = threading.Thread(target=work)
    worker.start()
    worker.join()


def churn():
    """Frames, code objects and threads come and go under the sampler."""

    def descend(depth):
        return descend(depth - 1) if depth else eval(compile("sum(range(50))", "made.py", "eval"))

    def work():
        cuda.cuCtxSetCurrent(context)
        upload()
        list(map(descend, range(0, 900, 9)))

    def in_threads():
        workers = [threading.Thread(target=work) for _ in range(12)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]

    for_a_while(in_threads)


garbage = [[] for _ in range(200_000)]
upload()
for step in sys.argv[1:]:
    globals()[step]()
    upload()
