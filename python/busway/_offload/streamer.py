"""Places a model's weights, profiles how it uses them, and then places them once more."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .. import _native
from .gpu_memory import OUT_OF_MEMORY
from .plan import Plan, plan
from .prefetch_window import RECENT, PrefetchWindow
from .weight import Weight

# How often the average weight is used before the second placement.
PROFILED_PASSES = 8


class Streamer:
    """Decides where each weight of one model is. The caller must hold `lock`."""

    def __init__(self, gpu: int, device: Any, window_size: int = 0) -> None:
        self.gpu, self.device = gpu, device
        self.lock = threading.RLock()
        self._weights: list[Weight] = []
        self.budget = self._fixed = self._uses_to_profile = 0
        self.is_profiling = False
        # It is called once the weights are in their final places.
        self.on_placed: Callable[[], None] = lambda: None
        # In the order of their first use.
        self._seen: dict[Weight, None] = {}
        self._recent: deque[Weight] = deque(maxlen=RECENT)
        # These belong on the host, and go there when no ordinary tensor shares their memory.
        self._to_spill: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._window = PrefetchWindow(gpu)
        self._window.start([], window_size)
        # Another streamer has taken these over, and only older views of them still come here.
        self._released: weakref.WeakSet[Weight] = weakref.WeakSet()

    def start(
        self, weights: Sequence[Weight], budget: int, fixed: int, expected: Collection[Weight]
    ) -> None:
        """Makes the first placement, which favours the `expected` weights. If any weight spills, it
        starts profiling."""
        for weight in weights:
            weight.uses, weight.has_spilled = int(weight in expected), weight.is_placed_on_host()
        first = plan(weights, budget, fixed)
        self._weights, self.budget, self._fixed = list(weights), budget, fixed
        self._uses_to_profile = PROFILED_PASSES * len(weights)
        for weight in weights:
            weight.uses = 0
            weight.leave_source()
        self._place(first)
        self.is_profiling = bool(first.spilled)
        self._weights = self._weights if self.is_profiling else []

    def drop_prefetched(self) -> None:
        self._window.make_room(self._window.size)

    def release(self, weights: set[Weight]) -> None:
        """Leaves these weights to another streamer."""
        self._released |= weights
        self._to_spill -= weights
        self._window.forget(weights)
        self._weights = [one for one in self._weights if one not in weights]
        self._seen = {one: None for one in self._seen if one not in weights}

    def window_size(self) -> int:
        return self._window.size

    def for_copies(self) -> "Streamer":
        """A streamer for a deep copy, whose weights keep their places. It relearns their order."""
        new = Streamer(self.gpu, self.device, self._window.size)
        new.budget = self.budget
        return new

    def clone(self, weight: Weight, owner: "Streamer") -> Weight:
        """A copy of a weight of `owner`."""
        new = weight.clone()
        if weight in owner._to_spill:
            self._to_spill.add(new)
        return new

    def take(self, weight: Weight, is_for_rows: bool) -> Any:
        """The whole weight, read-only, and ready in the order of the current stream."""
        source = weight.source()
        self._record_use(source, is_for_rows)
        if source.resident is not None:
            return weight.convert(source.resident)
        if source.is_packed() and not (source.is_converted or source in self._released):
            return weight.convert(self._window.take(source))
        return self._upload(weight)

    def take_table(self, weight: Weight) -> Any:
        """A table that is on the host, for reading rows, or `None` for any other weight."""
        if weight.resident is not None or weight.is_packed():
            return None
        self._record_use(weight, True)
        return weight.host

    def take_writable(self, weight: Weight, needs_copy: bool) -> Any:
        """The whole weight on the GPU, to be changed and given to `store`. It is not profiled."""
        if weight.resident is not None:
            return weight.resident.clone() if needs_copy else weight.resident
        self._window.discard(weight)
        return self._upload(weight)

    def store(self, weight: Weight, flat: Any, host_storage: Any) -> None:
        self._window.discard(weight)
        weight.store(flat, host_storage)

    def share(self, weight: Weight) -> Any:
        """The weight's own GPU memory. It stays resident while another tensor shares that."""
        weight.note_change()
        if weight.resident is None:
            self._window.discard(weight)
            weight.make_resident(self.gpu)
            self._to_spill.add(weight)
            # It may be used on any stream.
            _native.synchronize(self.gpu)
        return weight.resident

    def replace(self, old: Weight, flat: Any) -> Weight:
        """A weight in the memory of `flat`, which takes the place of `old` in the plan."""
        new = old.replacement(flat)
        # Another library may write to memory that it has lent to PyTorch.
        may_spill = flat.device == self.device and flat.untyped_storage().resizable() and new.nbytes
        if may_spill and not self.is_final(old):
            if old.resident is None or old in self._to_spill:
                self._to_spill.add(new)
            self._weights = [new if one is old else one for one in self._weights]
            self._seen = {new if one is old else one: None for one in self._seen}
        else:
            self._weights = [one for one in self._weights if one is not old]
            self._seen.pop(old, None)
        self._window.forget({old})
        return new

    def is_final(self, weight: Weight) -> bool:
        """Whether the weight is resident, and will never spill."""
        may_spill = weight in self._to_spill or (self.is_profiling and weight in self._weights)
        return weight.resident is not None and not may_spill

    def advance(self) -> None:
        """Starts the next uploads. Call it once the work on the weights taken has been queued."""
        # The operator has run, so it must not seem to have failed.
        try:
            if self.is_profiling and self._uses_to_profile <= 0:
                self._place_again()
            if self._to_spill:
                self._spill_released()
            self._window.advance()
        except OUT_OF_MEMORY:
            return

    def _upload(self, weight: Weight) -> Any:
        self._window.make_room(weight.size)
        return weight.upload(self.gpu)

    def _spill_released(self) -> None:
        released = [weight for weight in self._to_spill if not weight.is_aliased()]
        if released:
            # They may have been written to on any stream.
            _native.synchronize(self.gpu)
        for weight in released:
            weight.spill(self.gpu)
            self._to_spill.discard(weight)

    def _record_use(self, weight: Weight, is_for_rows: bool) -> None:
        if not self.is_profiling:
            return
        weight.row_score += 1 if is_for_rows else -2
        weight.is_read_whole |= not is_for_rows
        if weight not in self._recent:
            self._recent.append(weight)
            self._seen[weight] = None
            weight.uses += 1
            self._uses_to_profile -= 1

    def _plan(self) -> Plan:
        return plan(list(self._seen | dict.fromkeys(self._weights)), self.budget, self._fixed)

    def _place_again(self) -> None:
        self.is_profiling = False
        # A view of a weight that has been replaced may have been used too.
        current = set(self._weights)
        self._seen = {weight: None for weight in self._seen if weight in current}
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
            # From now on a weight lives only as long as its tensors do.
            self._weights, self._seen = [], {}
            self._recent.clear()
            self.on_placed()

    def _place(self, chosen: Plan) -> None:
        order = [one for one in chosen.spilled if isinstance(one, Weight)]
        spilled, aliased = set(order), {one for one in order if one.is_aliased()}
        self._window.start([one for one in order if not one.is_table], chosen.window)
        self._to_spill -= set(self._weights)
        self._to_spill |= aliased
        order = [one for one in order if one not in aliased]
        # The model may run on any stream.
        _native.synchronize(self.gpu)
        for weight in order:
            if weight.resident is not None or weight.is_table:
                weight.spill(self.gpu)
        # This precedes packing, so that staging buffers get pinned memory where that is capped.
        for weight in self._weights:
            if weight not in spilled:
                weight.make_resident(self.gpu)
        for weight in order:
            weight.spill(self.gpu)
        _native.synchronize(self.gpu)
