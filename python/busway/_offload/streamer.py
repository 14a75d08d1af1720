"""Places a model's weights, watches how it uses them, and then places them once more."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .. import _native
from .._to_device import to_device
from .plan import Plan, plan
from .stand_in import StandIn
from .weight import Weight
from .window import RECENT, Window

# How often the average weight is used before the second placing.
PASSES = 8


class Streamer:
    def __init__(self, weights: Sequence[Weight], budget: int, fixed: int, gpu: int) -> None:
        self.gpu, self.device = gpu, to_device(torch.empty(0, device="cpu"), gpu).device
        self.lock = threading.RLock()
        self._weights, self._budget, self._fixed = weights, budget, fixed
        # In the order of their first use.
        self._seen: dict[Weight, None] = {}
        self._recent: deque[Weight] = deque(maxlen=RECENT)
        self._uses_to_watch = PASSES * len(weights)
        self._window = Window(gpu)
        first = self._plan()
        self.has_spilled = self._is_watching = bool(first.spilled)
        self._place(first)

    def install(self) -> None:
        """While it watches, resident weights have stand-ins too."""
        for weight in self._weights:
            if weight.resident is None or self._is_watching:
                stand_in = StandIn(self, weight)
                stand_in._is_param = True
                weight.install(stand_in)
            else:
                weight.install(torch.nn.Parameter(weight.resident, requires_grad=False))

    def take(self, weight: Weight, is_for_rows: bool) -> Any:
        """The whole of it, ready in the order of the current stream."""
        with self.lock:
            self._note(weight, is_for_rows)
            if weight.resident is not None:
                return weight.resident
            if not weight.is_table:
                return self._window.take(weight)
            self._window.make_room(weight.size)
            return self._lend(weight, lambda: to_device(weight.host, self.gpu))

    def take_rows(self, weight: Weight, send: Callable[[Any, int], Any], is_view: bool) -> Any:
        """What `send` makes of a table on the host, or `None` for any other weight."""
        with self.lock:
            if not weight.is_table or weight.resident is not None:
                return None
            self._note(weight, True)
            sending = partial(send, weight.host, self.gpu)
            return self._lend(weight, sending) if is_view else sending()

    def advance(self) -> None:
        with self.lock:
            self._check()
            if self._is_watching and self._uses_to_watch <= 0:
                self._place_again()
            self._window.advance()

    def _check(self) -> None:
        try:
            self._window.loans.check()
        except RuntimeError:
            self._window.drop()
            raise

    def _lend(self, weight: Weight, send: Callable[[], Any]) -> Any:
        with self._window.loans.new_copy():
            self._window.loans.add(weight, copy := send())
        return copy

    def _note(self, weight: Weight, is_for_rows: bool) -> None:
        self._check()
        if not self._is_watching:
            return
        weight.row_score += 1 if is_for_rows else -2
        weight.is_read_whole |= not is_for_rows
        if weight not in self._recent:
            self._recent.append(weight)
            self._seen[weight] = None
            weight.uses += 1
            self._uses_to_watch -= 1

    def _plan(self) -> Plan:
        return plan(list(self._seen | dict.fromkeys(self._weights)), self._budget, self._fixed)

    def _place_again(self) -> None:
        self._is_watching = False
        were_tables = {weight: weight.is_table for weight in self._seen}
        for weight in self._seen:
            weight.is_table = weight.row_score > 0
        try:
            chosen = self._plan()
        except ValueError as error:
            for weight, was_table in were_tables.items():
                weight.is_table = was_table
            if any(one.is_table and one.is_read_whole for one in self._seen):
                message = f"the model reads all of an embedding, which passes the budget: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            self._place(chosen)
        finally:
            self.install()

    def _place(self, chosen: Plan) -> None:
        order = [one for one in chosen.spilled if isinstance(one, Weight)]
        spilled = set(order)
        self._window.start([one for one in order if not one.is_table], chosen.window)
        with torch.inference_mode(False):
            for weight in order:
                if weight.resident is not None or weight.is_table:
                    weight.spill(self.gpu)
            # Before the rest is packed, so that the ring is pinned where pinning is capped.
            for weight in self._weights:
                if weight not in spilled:
                    weight.settle(self.gpu)
            for weight in order:
                weight.spill(self.gpu)
        # The model may run on any stream.
        _native.synchronize(self.gpu)
