"""Chooses the weights that spill to the host, and the size of the prefetch window."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .. import _native

MIB = 1 << 20
# One weight is in use, and the ring has room for two more even if they do not compress.
PREFETCH_DEPTH = 3
# A backward pass uses a layer's weights again, and a larger ring still holds them by then.
# That ring makes more weights spill, but it saves more uploads than it adds.
TRAINING_DEPTH = 5
SEARCH_STEPS = 16
# Spilling only large weights is worth a link that has to be this much faster.
LARGE_ALLOWANCE = 1.05


@dataclass(eq=False)
class WeightProfile:
    size: int
    # A table, such as an embedding or a stack of experts, is read by rows and so is cheap to spill.
    is_table: bool = False
    uses: int = 0
    # For a table: whether the window must have room for all of it now and then.
    is_read_whole: bool = False
    # Whether it spilled under an earlier budget, so that spilling it costs nothing.
    has_spilled: bool = False
    # Whether the last plan found it to be used under a third as often as the most used weight.
    is_idle: bool = False
    # The GPU's time from its use to the next weight's, or zero if that has not been measured.
    duration: float = 0
    is_used_backward: bool = False


@dataclass(frozen=True)
class Plan:
    # In the order of use.
    spilled: list[WeightProfile]
    # Bytes of spilled weights that may be on the GPU at a time.
    window: int
    # The part of that for packed weights ahead of their use. The rest is for the one in use.
    ring: int = 0


class TooLittleError(ValueError):
    def __init__(self, budget: int, minimum: int) -> None:
        super().__init__(budget, minimum)
        self.budget, self.minimum = budget, minimum

    def __str__(self) -> str:
        return (
            f"vram={self.budget / MIB:,.1f} MiB is too little for this model. "
            f'The smallest that works is vram="{-(-self.minimum // MIB)}MiB"'
        )


def plan(items: Sequence[WeightProfile], budget: int, fixed: int) -> Plan:
    """`items` are in the order of use, and `fixed` bytes must stay on the GPU."""
    streamed = [item for item in items if not item.is_table]
    tables = [item for item in items if item.is_table]
    most_uses = max((item.uses for item in streamed), default=0)
    for item in streamed:
        item.is_idle = 3 * item.uses < most_uses
    sizes = sorted(item.size for item in streamed)
    reserve = max((table.size for table in tables if table.is_read_whole), default=0)
    excess = fixed + sum(item.size for item in items) - budget
    if excess <= 0:
        return Plan([], 0)
    minimum = fixed + reserve + min(sum(sizes), _native.UNPACKING_BYTES + max(sizes, default=0))
    minimum = min(minimum, budget + excess)
    if budget < minimum:
        raise TooLittleError(budget, minimum)
    excess, spilled, window, ring = excess + reserve, set(), 0, 0
    for table in sorted(tables, key=lambda item: (item.is_read_whole, -item.size)):
        if excess > 0:
            spilled.add(table)
            excess -= table.size
    if excess > 0:
        room = budget - fixed - reserve - _native.UNPACKING_BYTES
        largest, window = _window(sizes, room, any(item.is_used_backward for item in streamed))
        ring = window - largest if window - largest >= min(largest, _native.CHUNK_BYTES) else 0
        largest_idle = _largest_idle(streamed, largest)
        window = ring + max(largest, largest_idle)
        excess += window + _native.UNPACKING_BYTES
        by_size = _starts(streamed, [item.size for item in streamed])
        durations = [item.duration for item in streamed]
        starts = _starts(streamed, durations) if any(durations) else by_size
        for tier in _tiers(streamed, largest, largest_idle):
            if excess <= 0:
                break
            # Durations would count a slow host's time against the very weights that save it.
            candidates = _large_or_all(tier, largest, excess, by_size, window)
            chosen, _ = _spread(candidates, excess, starts, window)
            spilled.update(chosen)
            excess -= sum(item.size for item in chosen)
    return Plan([item for item in items if item in spilled], window + reserve, ring)


def _window(sizes: list[int], room: int, is_training: bool) -> tuple[int, int]:
    """The largest size that spills, and the window. An unusually large weight stays if it can."""
    sums = list(accumulate(sizes))
    median = sizes[bisect_left(sums, sums[-1] / 2)]
    # For each size, the room that is left if every weight up to that size spills.
    left = {size: room - (sums[-1] - below) for size, below in zip(sizes, sums, strict=True)}
    # The window displaces weights too, and should not cause most of the spilling.
    largest_at_full_depth = (sums[-1] - room) // PREFETCH_DEPTH
    size_limit = min(median, largest_at_full_depth)

    def merit(size: int) -> tuple[float, int, int]:
        # If the larger weights took all the room, none would be left to even out the uploads.
        spare = min(4 * left[size], room)
        return min(left[size] / size, 2), spare, size if size <= size_limit else -size

    largest = max(left, key=merit)
    full_depth = TRAINING_DEPTH if is_training else PREFETCH_DEPTH
    depth = full_depth if largest <= largest_at_full_depth else 2
    # A window of 1% of the weights covers the pause between two passes.
    wanted = max(depth * largest, sums[-1] // 100)
    return largest, min(wanted, left[largest])


def _largest_idle(items: Sequence[WeightProfile], largest: int) -> int:
    """The largest size above `largest` at which rarely used weights repay a window for them."""
    sizes = sorted(item.size for item in items if item.size > largest and item.is_idle)
    sums = zip(sizes, accumulate(sizes), strict=True)
    return max((size for size, total in sums if total >= 4 * size), default=0)


def _tiers(
    items: Sequence[WeightProfile], largest: int, largest_idle: int
) -> list[list[WeightProfile]]:
    """Groups weights in the order of spilling: unused, then rarely used, then the rest."""
    items = [item for item in items if item.size <= max(largest, largest_idle * item.is_idle)]
    tiers: dict[tuple[bool, ...], list[WeightProfile]] = {}
    for item in items:
        tiers.setdefault((item.uses > 0, not item.is_idle, not item.has_spilled), []).append(item)
    return [tiers[rank] for rank in sorted(tiers)]


def _starts(items: list[WeightProfile], lengths: Sequence[float]) -> dict[WeightProfile, float]:
    return dict(zip(items, [0, *accumulate(lengths)], strict=False))


def _large_or_all(
    items: list[WeightProfile],
    largest: int,
    wanted: int,
    starts: Mapping[WeightProfile, float],
    window: int,
) -> list[WeightProfile]:
    """Each use costs the host time, so large weights are better if they can be spread as evenly."""
    large = [item for item in items if 2 * item.size >= largest]
    if (total := sum(item.size for item in large)) < wanted:
        return items
    if 1.5 * wanted < total:
        return large
    (_, rate), (_, least_rate) = (_spread(one, wanted, starts, window) for one in (large, items))
    return large if rate <= LARGE_ALLOWANCE * least_rate else items


def _spread(
    items: list[WeightProfile], wanted: int, starts: Mapping[WeightProfile, float], window: int
) -> tuple[list[WeightProfile], float]:
    """At least `wanted` bytes of the items, for which the slowest link would do, and its rate."""

    def picked(rate: float) -> list[WeightProfile]:
        found, sent, now = [], 0.0, starts[items[0]]
        for item in items:
            # The link can be only a window ahead.
            sent, now = min(sent + rate * (starts[item] - now), window), starts[item]
            if sent >= 0:
                found.append(item)
                sent -= item.size
        return found

    low = wanted / (starts[items[-1]] - starts[items[0]] or 1) / 2
    high, chosen = low * 2**16, items
    for _ in range(SEARCH_STEPS):
        found = picked(rate := (low * high) ** 0.5)
        if sum(item.size for item in found) >= wanted:
            high, chosen = rate, found
        else:
            low = rate
    spare = sum(item.size for item in chosen) - wanted
    needed = []
    for item in reversed(chosen):
        if item.size <= spare:
            spare -= item.size
        else:
            needed.append(item)
    return needed, high
