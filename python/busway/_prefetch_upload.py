"""Uploads batches on a side stream, after any queued work that may be filling them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import _native, _stream_order
from ._frameworks import Framework, InFlightUpload, UploadStream
from ._imports import imported_module
from ._to_device import Leaves, Uploader

# Long enough for a loader to give a batch that it has ready.
_NEXT_BATCH_TIMEOUT_SECONDS = 0.001


class PrefetchedBatch(NamedTuple):
    batch: Any
    in_flight: InFlightUpload | None
    # The stream on which the framework made copies of its own, and an event after them.
    own_copies: tuple[int, _native.Event] | None
    # Only a pinned batch has this. It is set once the next batch's events have been recorded.
    next_is_ordered: threading.Event | None

    def wait(self) -> Any:
        """The batch, ready in the order of this thread's current stream."""
        if self.in_flight:
            upload_stream = self.in_flight.upload_stream
            self.in_flight.done.wait()
            upload_stream.record_stream(self.in_flight.arrays)
            framework, gpu = upload_stream.framework, upload_stream.gpu
            if self.own_copies and self.own_copies[0] != framework.stream(gpu):
                self.own_copies[1].wait()
        if self.next_is_ordered:
            # If the work on this batch were queued first, the next upload would wait for it.
            self.next_is_ordered.wait(_NEXT_BATCH_TIMEOUT_SECONDS)
        return self.batch


class PrefetchUploader(Uploader):
    """Uploads on a side stream, from the thread that iterates over `batches`."""

    def __init__(self, batches: Iterator[Any]) -> None:
        super().__init__(is_for_batches=True)
        self._is_filled_by_cpu = _is_filled_by_cpu(batches)
        self._upload_streams: dict[tuple[Framework, int], UploadStream] = {}
        self._earlier_use: _native.Event | None = None
        self._in_flight: InFlightUpload | None = None
        self._own_copies_stream: int | None = None
        self._next_is_ordered: threading.Event | None = None

    def upload_batch(
        self, send: Callable[..., Any], earlier_use: _native.Event | None
    ) -> PrefetchedBatch:
        """The upload waits for `earlier_use`, the work on a batch whose memory it may take."""
        self._earlier_use, self._own_copies_stream = earlier_use, None
        batch = send(uploader=self)
        in_flight, self._in_flight, stream = self._in_flight, None, self._own_copies_stream
        if not in_flight:
            self._release_previous()
        elif stream is not None:
            own_copies = stream, _native.Event(in_flight.upload_stream.gpu, stream)
            return PrefetchedBatch(batch, in_flight, own_copies, self._next_is_ordered)
        return PrefetchedBatch(batch, in_flight, None, self._next_is_ordered)

    def wait_for_sources(self, leaves: Leaves, are_own: bool, target: Framework, gpu: int) -> None:
        pending = [] if self._is_filled_by_cpu else _stream_order.pending_work(leaves, gpu)
        self._release_previous()
        if pending:
            self._next_is_ordered = threading.Event()
        for event in filter(None, [self._earlier_use, *pending]):
            event.wait()

    def upload(
        self, exports: Leaves, target: Framework, gpu: int, narrowing: _native.Narrowing
    ) -> tuple[Leaves, bool]:
        if (upload_stream := self._upload_streams.get((target, gpu))) is None:
            upload_stream = self._upload_streams[target, gpu] = target.upload_stream(gpu)
        arrays, has_skipped = upload_stream.upload(exports, narrowing)
        self._in_flight = upload_stream.in_flight
        self._own_copies_stream = target.stream(gpu) if has_skipped else None
        return arrays, has_skipped

    def finish(self) -> None:
        self._release_previous()
        for upload_stream in self._upload_streams.values():
            upload_stream.wait()

    def _release_previous(self) -> None:
        if self._next_is_ordered:
            self._next_is_ordered.set()
            self._next_is_ordered = None


def _is_filled_by_cpu(batches: Iterator[Any]) -> bool:
    """Whether a DataLoader's workers or default collation make the batches, with no GPU work."""
    loaders = imported_module("torch.utils.data.dataloader")
    if loaders is None:
        return False
    if type(batches) is loaders._SingleProcessDataLoaderIter:
        return vars(batches).get("_collate_fn") is loaders.default_collate
    return type(batches) is loaders._MultiProcessingDataLoaderIter
