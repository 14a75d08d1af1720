"""`prefetch`."""

import gc
import itertools
import queue
import threading
import weakref

import busway
import numpy
import pytest
from conftest import device_bytes, fetched, needs_test_driver, run_python


def numbered(count, size=300_000):
    """Refills one buffer, as readers do."""
    buffer, names = numpy.empty(size, numpy.int32), numpy.empty(1, "U4")
    for number in range(count):
        buffer[:] = names[:] = number
        yield {"x": buffer, "y": buffer[: number + 1], "number": number, "names": names}


def is_prefetching():
    return any(thread.name == "busway-prefetch" for thread in threading.enumerate())


@pytest.mark.parametrize("depth", [1, 3])
def test_batches_arrive_in_order_and_may_be_kept(framework, depth):
    batches = list(busway.prefetch(numbered(8), depth=depth, framework=framework))
    assert [batch["number"] for batch in batches] == list(range(8))
    for number, batch in enumerate(batches):
        assert (fetched(batch["x"]) == number).all() and batch["names"][0] == str(number)
        assert fetched(batch["y"]).tolist() == [number] * (number + 1)


def test_it_fetches_ahead_by_its_depth_and_no_further():
    made = queue.SimpleQueue()
    source = (made.put(number) or numpy.full(9, number) for number in itertools.count())
    for number, _ in zip(range(20), busway.prefetch(source, depth=2), strict=False):
        while made.get() < number + 2:
            pass
        assert made.empty()


def test_a_collection_gives_epochs_and_a_length():
    epochs = busway.prefetch([numpy.ones(2), "text", 3], dtype="float16")
    assert len(epochs) == 3
    for _ in range(2):
        first, *rest = epochs
        assert first.dtype == "float16" and rest == ["text", 3]
    assert list(busway.prefetch([])) == []
    with pytest.raises(ValueError, match="depth"):
        busway.prefetch([], depth=0)


def test_batches_are_made_under_the_callers_jax_options():
    jax = pytest.importorskip("jax")
    with jax.default_matmul_precision("highest"):
        batches = (jax.config.jax_default_matmul_precision for _ in range(1))
        assert list(busway.prefetch(batches)) == ["highest"]


def test_a_batch_that_would_stay_on_the_host_is_named_in_the_error():
    with pytest.raises(TypeError, match="only set"):
        list(busway.prefetch([{1, 2}]))


def test_a_new_loop_takes_a_shared_iterator_from_an_unfinished_one():
    class Persistent:
        def __init__(self):
            self.iterator = iter(lambda: next(self.numbers), 30)

        def __iter__(self):
            self.numbers = itertools.count()
            return self.iterator

    epochs = busway.prefetch(Persistent())
    peek = iter(epochs)
    assert epochs and next(peek) == 0 and list(epochs) == list(range(30))
    with pytest.raises(RuntimeError, match="newer loop"):
        list(peek)


def test_a_batch_does_not_wait_for_the_next_to_exist():
    requests = queue.SimpleQueue()
    answers = busway.prefetch(iter(requests.get, None))
    for number in range(3):
        requests.put([numpy.full(1, number)])
        assert fetched(next(answers)[0]) == number
    requests.put(None)
    assert list(answers) == []


@pytest.mark.parametrize("error", [KeyError("lost"), KeyboardInterrupt()])
def test_an_exception_comes_after_the_earlier_batches(error):
    def failing():
        yield from numbered(3)
        raise error

    seen = []
    with pytest.raises(type(error)) as raised:
        seen.extend(batch["number"] for batch in busway.prefetch(failing()))
    assert raised.value is error and seen == [0, 1, 2] and not is_prefetching()


def test_leaving_a_loop_ends_its_thread_and_releases_the_source():
    source = numbered(1000)
    is_held = weakref.ref(source)
    for _ in busway.prefetch(source):
        del source
        break
    gc.collect()
    assert not is_prefetching() and is_held() is None


@needs_test_driver
def test_no_ending_leaks_gpu_memory():
    before = device_bytes()
    next(busway.prefetch(numbered(9)))
    with pytest.raises(TypeError):
        list(busway.prefetch([numpy.ones(9), numpy.ones(9, "i1,i2"), numpy.ones(9)]))
    assert device_bytes() == before


def test_a_program_can_end_in_mid_loop():
    code = """
import itertools, time
copying = busway.prefetch(itertools.repeat(numpy.ones(1 << 20)), depth=20)
stuck = busway.prefetch(time.sleep(seconds) for seconds in (0, 999))
print(next(stuck), next(copying).shape)
"""
    assert run_python(code) == "None (1048576,)\n"
