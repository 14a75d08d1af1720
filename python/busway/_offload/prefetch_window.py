"""Predicts which spilled weights are used next, and uploads them ahead of their use."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from .._native import Packed, PendingUpload
from . import upload
from .weight import Weight

# Fused experts use two or three weights in turn, once for each expert.
RECENT = 3


class PrefetchWindow:
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._held: dict[Weight, tuple[Packed, PendingUpload]] = {}
        self.start([], 0)

    def start(self, order: Sequence[Weight], size: int) -> None:
        self._held.clear()
        self.size = size
        # The weight that last followed each one, and those predictions that were right last time.
        self._followed = dict(pairwise([*order, *order[:1]]))
        self._expected = dict(self._followed)
        self._recent, self._is_repeating = deque(order[-1:], RECENT), False
        self._reused: set[Weight] = set()

    def discard(self, weight: Weight) -> None:
        """Drops the weight's GPU copy, which is out of date."""
        self._held.pop(weight, None)

    def forget(self, weights: set[Weight]) -> None:
        """Removes weights that the model no longer has."""
        self._held = {one: held for one, held in self._held.items() if one not in weights}
        self._reused -= weights
        self._recent = deque((one for one in self._recent if one not in weights), RECENT)
        self._followed, self._expected = (
            {one: after for one, after in order.items() if weights.isdisjoint((one, after))}
            for order in (self._followed, self._expected)
        )

    def take(self, weight: Weight) -> Any:
        self._learn(weight)
        # A view from before the last `offload` may have changed it through another window.
        if weight not in self._held or self._held[weight][0] is not weight.host:
            self.discard(weight)
            self.make_room(weight.size)
            self._send(weight)
        return upload.claim(self._held[weight][1], self._gpu)

    def make_room(self, size: int) -> None:
        # Predicted weights are evicted first, and then the oldest.
        for weight in sorted(self._held, key=self._recent.__contains__):
            if self._free() < size:
                del self._held[weight]

    def advance(self) -> None:
        """Starts the next uploads. Call it once the work on the weights taken has been queued."""
        wanted, free = self._wanted(), self.size
        for weight in tuple(self._held):
            if weight in wanted:
                free -= weight.size
            else:
                del self._held[weight]
        for weight in wanted:
            if weight not in self._held and weight.is_packed():
                if (free := free - weight.size) < 0:
                    return
                self._send(weight)

    def _send(self, weight: Weight) -> None:
        self._held[weight] = weight.host, upload.send(weight.host, self._gpu)

    def _free(self) -> int:
        return self.size - sum(weight.size for weight in self._held)

    def _learn(self, weight: Weight) -> None:
        if not self._recent:
            self._recent.append(weight)
            return
        last = self._recent[-1]
        if weight in self._recent and self._followed.get(last) is not weight:
            self._reused.add(weight)
            self._is_repeating = True
            return
        # A wrong prediction wastes PCIe bandwidth, so none is made where the order changes.
        if self._followed.get(last) is weight:
            self._expected[last] = weight
        else:
            self._expected.pop(last, None)
        self._followed[last] = weight
        if self._is_repeating:
            self._recent.clear()
        self._is_repeating = False
        self._recent.append(weight)

    def _wanted(self) -> list[Weight]:
        """The weights that will be used again and those that are due next, as far as they fit."""
        wanted, room = [], self.size
        if not self._recent:
            return []
        for weight in self._recent if self._reused else ():
            if weight in self._reused and weight in self._held:
                wanted.append(weight)
                room -= weight.size
        upcoming = self._expected.get(self._recent[-1])
        while upcoming and (room := room - upcoming.size) >= 0:
            wanted.append(upcoming)
            upcoming = self._expected.get(upcoming)
        return wanted
