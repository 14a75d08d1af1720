"""Uploads batches on a side stream, after whatever work on the caller's may be filling them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import _native, _stream_order
from ._frameworks import Framework, Lane, Sent
from ._imports import imported_module
from ._to_device import Leaves, Uploader

# Long enough for a loader to give a batch that it has ready.
_NEXT_BATCH_TIMEOUT_SECONDS = 0.001


class Delivery(NamedTuple):
    batch: Any
    sent: Sent | None
    # The stream on which the framework made copies of its own, and their end.
    own_copies: tuple[int, _native.Event] | None
    # For a pinned batch. It is set once the next batch's events have been recorded.
    next_is_ordered: threading.Event | None

    def receive(self) -> Any:
        """The batch, ready in the order of this thread's current stream."""
        if self.sent:
            lane = self.sent.lane
            self.sent.landing.wait()
            lane.hand_over(self.sent.arrays)
            if self.own_copies and self.own_copies[0] != lane.framework.stream(lane.gpu):
                self.own_copies[1].wait()
        if self.next_is_ordered:
            # If the work on this batch were queued first, the next upload would wait for it.
            self.next_is_ordered.wait(_NEXT_BATCH_TIMEOUT_SECONDS)
        return self.batch


class AheadUploader(Uploader):
    """It is used on the thread that advances `batches`."""

    def __init__(self, batches: Iterator[Any]) -> None:
        super().__init__(is_for_batches=True)
        self._is_filled_by_cpu = _is_filled_by_cpu(batches)
        self._lanes: dict[tuple[Framework, int], Lane] = {}
        self._earlier_use: _native.Event | None = None
        self._sent: Sent | None = None
        self._own_copies_stream: int | None = None
        self._next_is_ordered: threading.Event | None = None

    def deliver(self, send: Callable[..., Any], earlier_use: _native.Event | None) -> Delivery:
        """The upload waits for `earlier_use`, the work on a batch whose memory it may take."""
        self._earlier_use, self._own_copies_stream = earlier_use, None
        batch = send(uploader=self)
        sent, self._sent, stream = self._sent, None, self._own_copies_stream
        if not sent:
            self._release_previous()
        elif stream is not None:
            own_copies = stream, _native.Event(sent.lane.gpu, stream)
            return Delivery(batch, sent, own_copies, self._next_is_ordered)
        return Delivery(batch, sent, None, self._next_is_ordered)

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
        if (lane := self._lanes.get((target, gpu))) is None:
            lane = self._lanes[target, gpu] = target.lane(gpu)
        arrays, has_gaps = lane.upload(exports, narrowing)
        self._sent, self._own_copies_stream = lane.sent, target.stream(gpu) if has_gaps else None
        return arrays, has_gaps

    def finish(self) -> None:
        self._release_previous()
        for lane in self._lanes.values():
            lane.settle()

    def _release_previous(self) -> None:
        if self._next_is_ordered:
            self._next_is_ordered.set()
            self._next_is_ordered = None


def _is_filled_by_cpu(batches: Iterator[Any]) -> bool:
    """Whether it is a DataLoader's, whose batches come from other processes or are stacked anew."""
    loaders = imported_module("torch.utils.data.dataloader")
    if loaders is None:
        return False
    if type(batches) is loaders._SingleProcessDataLoaderIter:
        return vars(batches).get("_collate_fn") is loaders.default_collate
    return type(batches) is loaders._MultiProcessingDataLoaderIter
