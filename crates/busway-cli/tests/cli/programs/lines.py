"""Copies from several kinds of place, and prints each size with the site that it should get."""

import ctypes
import sys
import threading

from package import send

cuda = ctypes.CDLL("libcuda.so.1")
context, device = ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(ctypes.byref(device), ctypes.c_size_t(4096))
host, sizes = bytes(4096), iter(range(1, 4096))
copy = cuda.cuMemcpyHtoD_v2


def size_for_this_line(below=""):
    frame, size = sys._getframe(1), next(sizes)
    function = "" if frame.f_code.co_name == "<module>" else f" in {frame.f_code.co_name}"
    print(size, f"lines.py:{frame.f_lineno}{function}{below}")
    return ctypes.c_size_t(size)


def in_a_hot_loop():
    cuda.cuCtxSetCurrent(context)
    for step in range(200):
        if step % 2:
            copy(device, host, size_for_this_line())
        else:
            send(copy, device, host, size_for_this_line(" > package.py:2 in send"))


def größe_数据():
    try:
        yield copy(device, host, size_for_this_line())
    finally:
        copy(device, host, size_for_this_line())


copy(device, host, size_for_this_line())
in_a_hot_loop()
list(größe_数据())
thread = threading.Thread(target=in_a_hot_loop)
thread.start()
thread.join()
[copy(device, host, size_for_this_line()) for _ in range(2)]
cuda.cuCtxSynchronize()
if sys.argv[1:]:
    raise KeyboardInterrupt
