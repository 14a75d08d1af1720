"""`prefetch`: overlaps H2D copies with compute."""

import atexit
import contextvars
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

from . import _frameworks, _native, _options
from ._frameworks import FrameworkName
from ._prefetch_upload import PrefetchedBatch, PrefetchUploader
from ._to_device import Uploader, send_tree

# How long leaving a loop waits for an iterable that is still making a batch.
_STOP_TIMEOUT_SECONDS = 1.0

_Send = Callable[..., Any]


def prefetch(
    batches: Iterable[Any],
    device: Any = None,
    *,
    depth: int = 3,
    dtype: Any = None,
    framework: FrameworkName | None = None,
) -> Iterable[Any]:
    """Gives each batch on the GPU, and fetches the next ones while it is being used.

    A thread advances `batches` and copies on a stream of its own. An exception from `batches` is
    raised after the earlier batches. The result can be iterated as often as `batches` can.

    Args:
        depth: How many batches may be on the GPU ahead of the one in use.
        device: As in `to_device`, and so are `dtype` and `framework`.
    """
    if operator.index(depth) < 1:
        raise ValueError(f"depth={depth} fetches nothing ahead. Give 1 or more")
    target = None if framework is None else _frameworks.named(framework)
    gpu, narrowing = _options.gpu_number(device), _options.narrowing(dtype)
    send = partial(send_tree, target=target, gpu=gpu, narrowing=narrowing)
    if isinstance(batches, Iterator):
        return _run(batches, send, depth)
    return _Epochs(batches, send, depth)


class _Epochs:
    def __init__(self, batches: Iterable[Any], send: _Send, depth: int) -> None:
        self._batches, self._send, self._depth = batches, send, depth

    def __iter__(self) -> Iterator[Any]:
        return _run(self._batches, self._send, self._depth)

    def __bool__(self) -> bool:
        """Python would otherwise ask for a length, which not every loader has."""
        return True

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]


def _run(batches: Iterable[Any], send: _Send, depth: int) -> Iterator[Any]:
    if any(framework.is_bound_to_thread() for framework in _frameworks.imported()):
        uploader = Uploader(is_for_batches=True)
        yield from (send(batch, uploader=uploader) for batch in batches)
        return
    thread = _PrefetchThread(batches, send, depth)
    try:
        thread.start()
        while (prefetched := thread.ready.get()) is not None:
            if isinstance(prefetched, BaseException):
                raise prefetched
            batch = prefetched.wait()
            upload_stream = prefetched.in_flight.upload_stream if prefetched.in_flight else None
            del prefetched
            yield batch
            del batch
            thread.permits.put(upload_stream.record_event() if upload_stream else None)
    finally:
        # An exception would otherwise hold itself, and a batch with it, through this frame.
        prefetched = None
        thread.stop()


class _PrefetchThread(threading.Thread):
    """Fetches a batch for each permit.

    Beyond the first few, a permit is an event after the GPU's work on an earlier batch. Waiting for
    it bounds memory, however far the program runs ahead of its GPU.
    """

    def __init__(self, batches: Iterable[Any], send: _Send, depth: int) -> None:
        super().__init__(name="busway-prefetch", daemon=True)
        self.batches, self.is_stopped = batches, False
        self.permits: SimpleQueue[_native.Event | None] = SimpleQueue()
        self.ready: SimpleQueue[PrefetchedBatch | BaseException | None] = SimpleQueue()
        self._advancing, self._is_replaced = threading.Lock(), False
        self._free_permits, self._send = depth + 1, send
        # This runs on the caller's thread, where a DataLoader can install its signal handler.
        self._iterator = self._take_iterator()
        self._variables = contextvars.copy_context()
        frameworks = [*_frameworks.imported(), _frameworks.DLPACK]
        self._states = [framework.thread_state() for framework in frameworks]
        self._uploader = PrefetchUploader(self._iterator)

    def _take_iterator(self) -> Iterator[Any]:
        """A DataLoader with persistent workers rewinds its one iterator, and hands it out again."""
        others = [other for other in list(_threads) if other.batches is self.batches]
        with ExitStack() as stack:
            for other in sorted(others, key=id):
                stack.enter_context(other._advancing)
            iterator = iter(self.batches)
            for other in others:
                other._is_replaced |= getattr(other, "_iterator", None) is iterator
        return iterator

    def start(self) -> None:
        _threads.add(self)
        super().start()

    def stop(self) -> None:
        self.is_stopped = True
        self.permits.put(None)
        if self.is_alive() and self is not threading.current_thread():
            self.join(_STOP_TIMEOUT_SECONDS)
        self.ready = SimpleQueue()

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                stack.callback(self._uploader.finish)
                for state in self._states:
                    stack.enter_context(state)
                while self._variables.run(self._prefetch_one):
                    pass
            self.ready.put(None)
        except BaseException as error:
            self.ready.put(error)
        finally:
            _threads.discard(self)
            del self._iterator, self._uploader
            if self.is_stopped:
                self.ready = SimpleQueue()

    def _prefetch_one(self) -> bool:
        self._free_permits -= 1
        earlier_use = self.permits.get() if self._free_permits < 0 else None
        with self._advancing:
            if self._is_replaced and not self.is_stopped:
                raise RuntimeError("a newer loop over the same batches has taken their iterator")
            batch = self if self.is_stopped else next(self._iterator, self)
        if batch is self or self.is_stopped:
            return False
        self.ready.put(self._uploader.upload_batch(partial(self._send, batch), earlier_use))
        return True


_threads: set[_PrefetchThread] = set()


@atexit.register
def _stop_all() -> None:
    """Stops the threads, so that CUDA does not shut down during a copy."""
    for thread in list(_threads):
        thread.stop()
