"""What is particular to PyTorch, CuPy and JAX: their own arrays, streams and allocators."""

import io

import busway
import numpy
import pytest
from conftest import needs_gpu, run_python

pytestmark = needs_gpu
# About 10 ms of a kernel.
CYCLES = 20_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_torch_gets_what_its_own_copies_give(torch):
    image = torch.rand(8, 3, 300, 200)
    waves = torch.rand(50, 2, dtype=torch.complex64)
    cases = [
        image.contiguous(memory_format=torch.channels_last),
        image[:, :, ::2].permute(3, 0, 1, 2),
        image.pin_memory(),
        image.pin_memory()[0, 0, :, 5],
        image[0, 0, 0].expand(9, -1),
        image.to(torch.bfloat16),
        torch.nn.Parameter(image[0]),
        waves.conj(),
        waves.conj().imag,
        torch.eye(5).to_sparse(),
        image.cuda()[..., ::3],
    ]
    for found, case in zip(busway.to_device(cases), cases, strict=True):
        for ours, theirs in ((found, case.cuda()), (busway.to_host(found), found.cpu())):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            assert ours.requires_grad == theirs.requires_grad
    assert busway.to_device(cases[0]).stride() == cases[0].stride()
    assert torch.equal(busway.to_device(image, dtype=torch.bfloat16), image.cuda().bfloat16())
    assert torch.equal(busway.to_host(image.cuda(), out=torch.empty_like(image)), image)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        busway.to_device(torch.empty(3, device="meta"))


def test_small_tensors_are_ordinary_and_separate(torch):
    batch = busway.to_device([torch.ones(4), torch.arange(4), numpy.ones(4)] * 5, "cuda:0")
    assert len({tensor.untyped_storage().data_ptr() for tensor in batch}) == 15
    torch.save(batch, io.BytesIO())
    batch[0].requires_grad_().sum().backward()
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    assert not busway.to_device({"words": packed, "x": batch[1]})["words"].batch_sizes.is_cuda


@pytest.mark.parametrize("sizes", [[100], [100] * 9, [1 << 24]])
def test_copies_follow_torchs_current_stream(torch, sizes):
    pinned = [torch.zeros(size).pin_memory() for size in sizes]
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.empty(size, device="cuda") for size in sizes]
        torch.cuda._sleep(CYCLES)
        for tensor in late:
            tensor.fill_(9)
        # The upload gets the same memory, while those fills are still queued.
        del late, tensor
        on_gpu = busway.to_device([torch.ones(size) for size in sizes])
        torch.cuda._sleep(CYCLES)
        assert all((one == 2).all() for one in busway.to_host([one * 2 for one in on_gpu]))
        torch.cuda._sleep(CYCLES)
        for to, source in zip(pinned, on_gpu, strict=True):
            to.copy_(source, non_blocking=True)
        assert all((one == 1).all() for one in busway.to_device(pinned))


def test_torch_out_of_memory_is_its_own_and_leaks_nothing(torch):
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        busway.to_device([torch.ones(1 << 20), torch.ones(1).expand(1 << 40)])
    with pytest.raises(busway.OutOfMemoryError):
        busway.to_device(torch.ones(1).expand(1 << 40), framework="busway")
    assert torch.cuda.memory_allocated() <= before


def test_prefetch_never_reuses_a_batch_that_torch_still_needs(torch):
    data = torch.arange(40.0)[:, None].expand(-1, 1 << 20)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), num_workers=2)
    torch.cuda.empty_cache()
    before, means = torch.cuda.memory_reserved(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for (batch,) in busway.prefetch(loader):
            torch.cuda._sleep(CYCLES)
            means.append(batch.mean())
        assert torch.stack(means).tolist() == list(range(40))
    assert torch.cuda.memory_reserved() - before < 64 << 20


def test_prefetch_never_reuses_a_batch_that_cupy_still_needs(cupy):
    source = 'extern "C" __global__ void spin() { for (long t = clock64(); clock64() < t + %d;); }'
    spin, sums = cupy.RawKernel(source % CYCLES, "spin"), []
    batches = (numpy.full(1 << 18, number, "f4") for number in range(30))
    with cupy.cuda.Stream(non_blocking=True):
        for batch in busway.prefetch(batches, framework="cupy"):
            spin((1,), (1,), ())
            sums.append(batch.max())
        assert [int(one) for one in busway.to_host(sums)] == list(range(30))


def test_strided_cupy_arrays_are_downloaded(cupy):
    cube = cupy.random.rand(30, 40, 50)
    for view in (cube.T, cube[::-1, 2:, ::3], cube[:, 4, 5]):
        numpy.testing.assert_array_equal(busway.to_host(view), view.get(), strict=True)


def test_jax_arrays_are_distinct_and_never_narrowed_unasked():
    import jax

    sent = [numpy.full(shape, number, "f4") for number in range(4) for shape in ((), (9,))]
    on_gpu = busway.to_device(sent, jax.devices()[0], framework="jax")
    assert [float((one + 1).max()) for one in on_gpu] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert not jax.numpy.zeros(9).any()
    with pytest.raises(TypeError, match="dtype='float32'"):
        busway.to_device(numpy.ones(3), framework="jax")


def test_each_framework_borrows_a_device_array(torch, cupy):
    import jax

    sent = numpy.arange(12, dtype="f4").reshape(3, 4)
    borrowers = [torch.from_dlpack, torch.as_tensor, cupy.from_dlpack, cupy.asarray]
    for borrow in [*borrowers, jax.dlpack.from_dlpack]:
        assert (borrow(busway.to_device(sent)) + 0).tolist() == sent.tolist()
    assert torch.from_dlpack(busway.to_device(sent.T)).tolist() == sent.T.tolist()


def test_a_recording_of_torch_has_its_finding(torch):
    large = torch.ones(1 << 24)
    with busway.record() as recording:
        for _ in range(5):
            with torch.cuda.nvtx.range("upload step"):
                large.cuda().sum()
    first = recording.json()["findings"][0]
    assert first["id"] == "pageable" and "test_frameworks.py" in first["sites"][0]
    assert b"upload step" in recording.path.read_bytes()


def test_torchs_profiler_works_after_a_recording_and_is_named_before_one():
    code = """
import torch
with busway.record():
    torch.ones(9).cuda().sum().item()
with torch.profiler.profile() as profile:
    torch.ones(9).cuda().sum().item()
print(sum("Memcpy HtoD" in event.name for event in profile.events()))
try:
    busway.record().__enter__()
except RuntimeError as error:
    print(error)
"""
    copies, unsupported = run_python(code, TEARDOWN_CUPTI="0").splitlines()
    assert copies == "1" and "torch.profiler" in unsupported


def test_prefetch_keeps_torchs_modes_and_outlives_changes_to_its_batches(torch):
    weight, counter = torch.nn.Parameter(torch.ones(1 << 26)), torch.zeros(1, device="cuda")
    words = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])

    def batches():
        for _ in range(4):
            yield counter.add_(1), weight, torch.is_grad_enabled(), torch.is_autocast_enabled()
        yield words

    seen = []
    with torch.no_grad(), torch.autocast("cuda"):
        for batch in busway.prefetch(batches()):
            weight.data = torch.ones(1 << 26)
            seen.append(batch)
    *numbered, moved = seen
    for number, (count, ones, has_grad, is_cast) in enumerate(numbered, 1):
        assert count == number and ones.all() and is_cast and not has_grad
    assert moved.data.is_cuda and not busway.to_host(moved).data.is_cuda
