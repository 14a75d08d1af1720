"""Places a model's weights, profiles how it uses them, and then places them once more."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from .. import _native
from . import graphs
from .gpu_memory import OUT_OF_MEMORY
from .plan import Plan, plan
from .prefetch_window import PrefetchWindow
from .timeline import Timeline
from .weight import Weight

# How often the average weight is used before the second placement.
PROFILED_PASSES = 8
# Fused experts use two or three weights in turn, once for each expert. That counts as one use.
RECENT = 3
HISTORY = 8192


class Streamer:
    """Decides where each weight of one model is. The caller must hold `lock`."""

    def __init__(self, gpu: int, device: Any) -> None:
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
        # The latest uses, from which the ring learns their order.
        self._history: deque[Weight] = deque(maxlen=HISTORY)
        self._timeline = Timeline()
        # These belong on the host, and go there when no ordinary tensor shares their memory.
        self._to_spill: weakref.WeakSet[Weight] = weakref.WeakSet()
        self.window = PrefetchWindow(gpu)
        # Compiled code and CUDA graphs depend on the wrappers that they have seen.
        self.keeps_wrappers = self.is_compiled = False
        # Once a kernel has taken a weight's address, the program may be keeping any weight's.
        self.has_fixed_addresses = False
        # Another streamer has taken these over, and only older views of them still come here.
        self._released: weakref.WeakSet[Weight] = weakref.WeakSet()

    def start(
        self,
        given: Sequence[Weight],
        budget: int,
        fixed: int,
        expected: Collection[Weight],
        earlier: Sequence["Streamer"],
    ) -> None:
        """Makes the first placement, which favours the `expected` weights. If any weight spills, it
        starts profiling. A budget that is refused leaves the `earlier` streamers as they were."""
        weights = [weight for weight in given if not weight.is_mapped]
        for weight in weights:
            weight.uses, weight.has_spilled = int(weight in expected), weight.is_placed_on_host()
        first = plan(weights, budget, fixed)
        for streamer in earlier:
            streamer.window.close()
        self.has_fixed_addresses = any(one.has_fixed_addresses for one in earlier)
        self.keeps_wrappers |= self.has_fixed_addresses
        for weight in given:
            weight.streamer = weakref.ref(self)
        self._weights, self.budget, self._fixed = list(weights), budget, fixed
        self._uses_to_profile = PROFILED_PASSES * len(weights)
        for weight in weights:
            weight.uses, weight.is_used_backward = 0, False
            weight.leave_source()
        self._place(first)
        self.is_profiling = bool(first.spilled)
        self._weights = self._weights if self.is_profiling else []

    def stop_profiling(self) -> None:
        """Leaves the weights where they are."""
        self.is_profiling, self._weights, self._seen = False, [], {}
        self._recent.clear()
        self._history.clear()
        self._timeline = Timeline()

    def release(self, weights: set[Weight]) -> None:
        """Leaves these weights to another streamer."""
        self._released |= weights
        self._to_spill -= weights
        self._weights = [one for one in self._weights if one not in weights]
        self._seen = {one: None for one in self._seen if one not in weights}

    def for_copies(self) -> "Streamer":
        """A streamer for a deep copy, whose weights keep their places. It relearns their order."""
        new, window = Streamer(self.gpu, self.device), self.window
        new.budget, new.window = (
            self.budget,
            PrefetchWindow(self.gpu, window.size, window.ring_size),
        )
        return new

    def clone(self, weight: Weight, owner: "Streamer") -> Weight:
        """A copy of a weight of `owner`."""
        new = weight.clone(self.gpu)
        if weight in owner._to_spill:
            self._to_spill.add(new)
        return new

    def take(self, weight: Weight, is_for_rows: bool, span: tuple[int, int] | None = None) -> Any:
        """The weight, read-only, and ready in the order of the current stream. With a `span`, only
        those of its bytes may have their values."""
        source = weight.source()
        self._record_use(source, is_for_rows)
        if source.is_mapped:
            if is_for_rows and source is weight:
                return source.resident
            # A matrix product reads its operands many times, which is slow over PCIe.
            return weight.convert(source.resident.clone())
        if self.is_profiling and self.device.type == "cuda":
            # The first passes are slowed by loading and compiling.
            if 0 < 2 * self._uses_to_profile <= PROFILED_PASSES * len(self._weights):
                with self._timeline.fetch(source, self.device):
                    return self._fetch(weight, source, span)
        return self._fetch(weight, source, span)

    def _fetch(self, weight: Weight, source: Weight, span: tuple[int, int] | None) -> Any:
        if (resident := source.resident) is not None:
            return weight.convert(resident)
        if not source.is_packed():
            on_gpu = source.host.on_gpu if graphs.capturing() else None
            flat = None if on_gpu is None else on_gpu.clone()
        elif not self._released or source not in self._released:
            flat = self.window.take(source.host, None if weight.is_cast() else span)
        else:
            flat = None
        if flat is None and graphs.capturing():
            raise weight.unsupported("a CUDA graph needs a larger budget, and pinned memory")
        return weight.upload(self.gpu) if flat is None else weight.convert(flat)

    def take_table(self, weight: Weight) -> Any:
        """A table that is on the host, for reading rows, or `None` for any other weight."""
        if weight.resident is not None or weight.is_packed():
            return None
        self._record_use(weight, True)
        return weight.host

    def take_writable(self, weight: Weight, needs_copy: bool) -> Any:
        """The whole weight on the GPU, to be changed and stored. It is not profiled."""
        if weight.resident is None:
            if graphs.capturing():
                raise weight.unsupported("a CUDA graph cannot change it")
            return weight.upload(self.gpu)
        self._note_capture(weight)
        return weight.resident.clone() if needs_copy else weight.resident

    def share(self, weight: Weight) -> Any:
        """The weight's own GPU memory. It stays resident while another tensor shares that."""
        weight.note_change()
        if weight.resident is None:
            weight.make_resident(self.gpu)
            self._to_spill.add(weight)
            # It may be used on any stream.
            _native.synchronize(self.gpu)
        return weight.resident

    def fix_address(self, weight: Weight) -> Any:
        """Memory that stays the weight's own, for a kernel that takes its address."""
        if weight.resident is None:
            weight.map(self.gpu)
        weight.note_change()
        self._to_spill.discard(weight)
        self.has_fixed_addresses = self.keeps_wrappers = True
        self.stop_profiling()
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
        return new

    def is_final(self, weight: Weight) -> bool:
        """Whether the weight is resident, and will never spill."""
        if weight.resident is None or weight.is_mapped:
            return False
        may_spill = weight in self._to_spill or (self.is_profiling and weight in self._weights)
        return weight.resident.device != self.device or not (may_spill or self.keeps_wrappers)

    def has_moves_due(self) -> bool:
        return (self.is_profiling and self._uses_to_profile <= 0) or bool(self._to_spill)

    def make_moves(self) -> None:
        """Call it once the work on the weights taken has been queued."""
        # The operator has run, so it must not seem to have failed.
        with suppress(*OUT_OF_MEMORY):
            if graphs.may_move_weights():
                if self.is_profiling and self._uses_to_profile <= 0:
                    self._place_again()
                self._spill_released()
            elif self.is_profiling:
                self.stop_profiling()
                self.on_placed()

    def _spill_released(self) -> None:
        released = [weight for weight in self._to_spill if not weight.is_aliased()]
        if released:
            # They may have been written to on any stream.
            _native.synchronize(self.gpu)
        for weight in released:
            weight.spill(self.gpu)
            self._to_spill.discard(weight)

    def _note_capture(self, weight: Weight) -> None:
        if graph := graphs.capturing():
            self.keeps_wrappers = True
            self.stop_profiling()
            graph.depend_on(weight.location, self.lock, weight.location.handle)

    def _record_use(self, weight: Weight, is_for_rows: bool) -> None:
        self._note_capture(weight)
        if not self.is_profiling:
            return
        self._history.append(weight)
        weight.row_score += 1 if is_for_rows else -2
        weight.is_read_whole |= not is_for_rows
        weight.is_used_backward |= torch._C._current_graph_task_id() != -1
        if weight not in self._recent:
            self._recent.append(weight)
            self._seen[weight] = None
            weight.uses += 1
            self._uses_to_profile -= 1

    def _plan(self) -> Plan:
        return plan(list(self._seen | dict.fromkeys(self._weights)), self.budget, self._fixed)

    def _place_again(self) -> None:
        self.is_profiling = False
        _native.synchronize(self.gpu)
        self._timeline.set_durations()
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
            self.stop_profiling()
            self.on_placed()

    def _place(self, chosen: Plan) -> None:
        order = [one for one in chosen.spilled if isinstance(one, Weight)]
        spilled, aliased = set(order), {one for one in order if one.is_aliased()}
        self.window = PrefetchWindow(self.gpu, chosen.window, chosen.ring)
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
        self.window.open([one.host for one in self._history or order if one.is_packed()])
        _native.synchronize(self.gpu)
