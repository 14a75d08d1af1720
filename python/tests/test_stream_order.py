"""Every entry point reads pinned memory only after the queued work that fills it."""

import ctypes
import itertools
import sys
from contextlib import ExitStack

import busway
import numpy
import pytest
from conftest import ON_GPU, call, fetched, needs_gpu, needs_test_driver, use_context

LEGACY = 1
DELAY_MICROSECONDS = 30_000
Pointer = ctypes.c_size_t


class Pinned:
    """Arrays of zeros in pinned memory, which a stream fills with ones after a delay."""

    def __init__(self):
        use_context(0)
        self.ones, self.addresses = busway.to_device(numpy.ones(1 << 20, "f4")), []
        self.stream = LEGACY

    def zeros(self, count):
        self.addresses.append(address := Pointer())
        call("cuMemHostAlloc", ctypes.byref(address), Pointer(4 * count), 1)
        array = numpy.frombuffer((ctypes.c_float * count).from_address(address.value), "f4")
        array[:] = 0
        return array

    def fill_late(self, array):
        use_context(0)
        stream, source = Pointer(self.stream), self.ones.__cuda_array_interface__["data"][0]
        call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, Pointer(DELAY_MICROSECONDS))
        places = Pointer(array.ctypes.data), Pointer(source), Pointer(array.nbytes)
        call("cuMemcpyDtoHAsync_v2", *places, stream)
        return array

    def pending(self, count=4096):
        return self.fill_late(self.zeros(count))


@pytest.fixture
def pinned():
    yield (memory := Pinned())
    call("cuCtxSynchronize")
    for address in memory.addresses:
        call("cuMemFreeHost", address)


@pytest.fixture
def torch(pinned, torch_gpu, monkeypatch):
    """PyTorch, on a side stream that is the one that fills `pinned`."""
    torch = sys.modules["torch"]
    with ExitStack() as stack:
        if ON_GPU:
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            pinned.stream = torch.cuda.current_stream().cuda_stream
        else:
            call("cuStreamCreate", ctypes.byref(stream := Pointer()), 1)
            pinned.stream, adapter = stream.value, "busway._frameworks.for_torch.Adapter"
            monkeypatch.setattr(f"{adapter}.stream", lambda *_: stream.value)
            monkeypatch.setattr(f"{adapter}.uses_streams", lambda _: True)
        yield torch


def values(array):
    call("cuCtxSynchronize")
    return array.cpu().numpy() if hasattr(array, "is_cuda") else fetched(array)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__

    def __dlpack_device__(self):
        return 3, 0


def first(batches):
    return next(iter(batches))


ENTRY_POINTS = {
    "to_device": busway.to_device,
    "narrowed": lambda data: busway.to_device(data, dtype="float16"),
    "batched": lambda data: busway.to_device([numpy.ones(4, "f4"), data, data])[1],
    "prefetch": lambda data: first(busway.prefetch([data])),
    "pack": lambda data: busway.to_device(busway.pack(data)),
    "to_host": lambda data: busway.to_device(busway.to_host([data])[0]),
}
FORMS = {
    "numpy": lambda array: array,
    "strided": lambda array: array[::2],
    "buffer": memoryview,
    "dlpack": OnlyDlpack,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_views_of_pinned_memory_follow_the_default_stream(pinned, entry, form):
    assert (values(ENTRY_POINTS[entry](FORMS[form](pinned.pending()))) == 1).all()


def test_swapped_bytes_are_not_read_early(pinned):
    sent = busway.to_device(pinned.pending().view(">i4"))
    assert (values(sent) == numpy.ones(1, "f4").view(">i4")).all()


def test_to_host_is_complete_for_host_arrays_and_writes_out_last(pinned):
    assert (busway.to_host(pinned.pending()) == 1).all()
    twos = busway.to_device(numpy.full(4096, 2, "f4"))
    out = busway.to_host([twos], out=[pinned.pending()])[0]
    call("cuCtxSynchronize")
    assert (out == 2).all()


@pytest.mark.parametrize("count", [4096, 1 << 20])
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_tensors_follow_torchs_current_stream(pinned, torch, entry, count):
    assert (values(ENTRY_POINTS[entry](torch.from_numpy(pinned.pending(count)))) == 1).all()


def test_a_copy_to_another_framework_follows_the_sources_stream(pinned, torch, framework):
    for form in (torch.from_numpy, lambda array: array):
        assert (values(busway.to_device(form(pinned.pending()), framework=framework)) == 1).all()


def test_a_lazy_negation_is_not_resolved_early(pinned, torch):
    packed = busway.pack(torch._neg_view(torch.from_numpy(pinned.pending())))
    assert (busway.to_host(packed) == -1).all()


@needs_gpu
def test_what_torch_copies_itself_is_not_narrowed_early(pinned, torch):
    tensor = torch.from_numpy(pinned.pending()).requires_grad_()
    assert (busway.to_device(tensor, dtype="float16") == 1).all()


@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
def test_offload_follows_the_stream(pinned, torch, small_weights_spill, kind):
    layers = torch.nn.ModuleList(getattr(torch.nn, kind)(64, 64) for _ in range(8))
    arrays = [pinned.zeros(64 * 64) for _ in layers]
    for layer, array in zip(layers, arrays, strict=True):
        layer.weight.data = torch.from_numpy(pinned.fill_late(array)).view(64, 64)
    busway.offload(layers, 3 * 4 * 64 * 64)
    assert all((layer.weight.to("cpu", copy=True) == 1).all() for layer in layers)


def test_prefetch_follows_work_that_its_batches_queue(pinned, torch):
    arrays = [pinned.zeros(4096) for _ in range(5)]
    batches = (torch.from_numpy(pinned.fill_late(array)) for array in arrays)
    assert all((values(batch) == 1).all() for batch in list(busway.prefetch(batches)))


@needs_test_driver
def test_pack_and_prefetch_follow_the_stream_of_the_gpu_that_they_are_given(pinned):
    use_context(1)
    array, stream = pinned.zeros(4096), Pointer(LEGACY)
    ones = busway.to_device(numpy.ones(4096, "f4"), 1)
    source = Pointer(ones.__cuda_array_interface__["data"][0])
    for send in (lambda: busway.pack(array, 1), lambda: first(busway.prefetch([array], 1))):
        array[:] = 0
        use_context(1)
        call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, Pointer(DELAY_MICROSECONDS))
        call("cuMemcpyDtoHAsync_v2", Pointer(array.ctypes.data), source, Pointer(4 * 4096), stream)
        use_context(0)
        assert (busway.to_host(send()) == 1).all()


@needs_test_driver
@pytest.mark.parametrize("source", ["pageable", "pinned", "loader"])
def test_prefetch_does_not_wait_for_the_work_on_the_last_batch(pinned, torch, monkeypatch, source):
    monkeypatch.setattr("busway._prefetch_upload._NEXT_BATCH_TIMEOUT_SECONDS", 5)
    batches, ahead, flag = [torch.zeros(9) for _ in range(8)], 7, pinned.zeros(1)
    if source == "pinned":
        batches, ahead = [torch.from_numpy(pinned.zeros(9)) for _ in batches], 1
    if source == "loader":
        # Only a build for CUDA can pin a loader's batches.
        monkeypatch.setattr(busway._native, "any_pinned", lambda *_: True)
        batches = torch.utils.data.DataLoader(batches)
    loop = iter(busway.prefetch(batches, depth=8))
    # They are kept, since the test driver's way to free one waits for every stream.
    received = [next(loop)]
    call("cuStreamWaitValue32_v2", Pointer(pinned.stream), Pointer(flag.ctypes.data), 1, 0)
    monkeypatch.setattr("busway._prefetch_upload._NEXT_BATCH_TIMEOUT_SECONDS", 0)
    try:
        # It hangs here if an upload waits for the stream.
        received.extend(itertools.islice(loop, ahead))
        assert len(received) == 1 + ahead
    finally:
        flag[0] = 1
        loop.close()


@needs_gpu
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_cupys_pinned_memory_follows_its_current_stream(pinned, entry):
    cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")
    array = cupyx.zeros_pinned(4096, "f4")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        pinned.stream = stream.ptr
        assert (values(ENTRY_POINTS[entry](pinned.fill_late(array))) == 1).all()


@needs_gpu
def test_prefetch_follows_a_download_that_torch_has_queued(torch):
    def batches():
        for number in range(8):
            torch.cuda._sleep(20_000_000)
            yield torch.full((1 << 20,), number, device="cuda").to("cpu", non_blocking=True)

    assert [int(batch[-1]) for batch in list(busway.prefetch(batches()))] == list(range(8))
