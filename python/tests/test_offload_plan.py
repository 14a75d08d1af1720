"""Which weights `offload` spills."""

import random
import re
from itertools import pairwise

import pytest
from busway._native import UNPACKING_BYTES, parse_vram
from busway._offload.plan import MIB, WeightProfile, plan


def needs(items, chosen):
    """The bytes on the GPU under that plan."""
    streamed = [item.size for item in chosen.spilled if not item.is_table]
    assert all(one.size <= chosen.window for one in chosen.spilled if one.is_read_whole)
    assert max(streamed, default=0) <= chosen.window
    resident = sum(item.size for item in set(items) - set(chosen.spilled))
    return resident + chosen.window + UNPACKING_BYTES * bool(streamed)


def test_any_budget_is_kept_or_refused_with_the_smallest_that_works():
    draw, refused = random.Random(1), 0
    for _ in range(2000):
        sizes = [draw.randint(1, draw.choice([4, 300])) * MIB for _ in range(4)]
        count = draw.randint(0, 40)
        items = [
            WeightProfile(
                draw.choice(sizes), draw.random() < 0.1, draw.randint(0, 9), draw.random() < 0.1
            )
            for _ in range(count)
        ]
        fixed = draw.randint(0, 9) * MIB
        budget = draw.randint(0, sum(item.size for item in items) + 20 * MIB)
        try:
            plan(items, budget, fixed)
        except ValueError as error:
            budget, refused = parse_vram(re.search('"(.*)"', str(error))[1]), refused + 1
            with pytest.raises(ValueError, match="too little"):
                plan(items, budget - MIB, fixed)
        assert fixed + needs(items, plan(items, budget, fixed)) <= budget
    assert 100 < refused < 1900


@pytest.mark.parametrize("share", [0.89, 0.5])
def test_a_llama_spills_its_embedding_and_its_largest_layers_evenly(share):
    layers = [WeightProfile(size * MIB) for size in (32, 8, 8, 32, 112, 112, 112) * 32]
    items = [WeightProfile(1002 * MIB, is_table=True), *layers, WeightProfile(1002 * MIB)]
    budget = int(share * sum(item.size for item in items))
    chosen = plan(items, budget, 0)
    assert chosen.spilled[0] is items[0] and {one.size for one in chosen.spilled[1:]} == {112 * MIB}
    assert 0 <= budget - needs(items, chosen) < 112 * MIB
    large = [item for item in layers if item.size == 112 * MIB]
    gaps = [b - a for a, b in pairwise(map(large.index, chosen.spilled[1:]))]
    assert max(gaps) - min(gaps) <= 1


@pytest.mark.parametrize(("is_training", "ring"), [(False, 224), (True, 448)])
@pytest.mark.parametrize("attention_time", [0, 1, 5])
def test_a_llama_in_a_third_keeps_its_attention_on_any_host(is_training, ring, attention_time):
    items = [WeightProfile(size * MIB) for size in (32, 8, 8, 32, 112, 112, 112) * 16]
    for item in items:
        item.duration = attention_time and (1 if item.size == 112 * MIB else attention_time)
        item.is_used_backward = is_training
    chosen = plan(items, sum(item.size for item in items) * 36 // 100, 0)
    assert {one.size for one in chosen.spilled} == {112 * MIB} and chosen.ring == ring * MIB


def test_small_weights_spill_too_where_the_large_ones_are_used_together():
    items = [WeightProfile(size * MIB) for size in [*[64] * 40, *[16] * 100]]
    chosen = plan(items, sum(item.size for item in items) // 2, 0)
    assert {one.size for one in chosen.spilled} == {16 * MIB, 64 * MIB}


def test_weights_spill_where_the_gpu_computes_for_longest():
    quick, slow = ([WeightProfile(64 * MIB, duration=it) for _ in range(60)] for it in (1, 3))
    spilled = set(plan([*quick, *slow], 64 * 64 * MIB, 0).spilled)
    assert len(spilled) == 60 and 43 <= len(spilled.intersection(slow)) <= 47


def test_the_larger_weights_spill_too_where_they_would_take_all_the_room():
    double, single = [108] * 2 + [18] * 8 + [72] * 4, [54, 72, 18, 18, 18, 90]
    items = [WeightProfile(size * MIB) for size in double * 6 + single * 12]
    chosen = plan(items, sum(item.size for item in items) // 3, 0)
    assert max(one.size for one in chosen.spilled) == 90 * MIB and chosen.ring == 180 * MIB
    assert sum(one.size == 72 * MIB for one in chosen.spilled) < 36


def test_two_very_large_weights_do_not_make_everything_spill():
    items = [WeightProfile(size * MIB) for size in [600, *[30] * 28, 600]]
    assert sum(one.size for one in plan(items, 1836 * MIB, 0).spilled) <= 400 * MIB
