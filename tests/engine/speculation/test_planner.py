"""How many drafts are verified, by their chances, by the batch, and by what they cost."""

import random
from itertools import product

import pytest

from tokenloom.engine.speculation.acceptance import Acceptance
from tokenloom.engine.speculation.drafter import Offer
from tokenloom.engine.speculation.planner import MIN_GAIN, Planner
from tokenloom.engine.speculation.step_times import StepTimes

# A chip that is bound by memory up to 8 rows, and then by arithmetic.
TIMES = StepTimes(
    step=[0, *(max(7 + rows / 8, rows) for rows in range(1, 33))],
    draft=[0, *(1 + rows / 8 for rows in range(1, 17))],
)
PLANNER = Planner(TIMES, adaptive=True)


def offer(rate, count=4, **more):
    return Offer([rate**depth for depth in range(1, count + 1)], **more)


def test_guesses_get_the_counts_that_a_search_finds_fastest():
    rng = random.Random(0)
    for _ in range(200):
        offers = [offer(rng.random(), rng.randint(1, 4)) for _ in range(rng.randint(1, 3))]
        rows, room = len(offers) + rng.randint(0, 6), rng.randint(0, 9)

        def rate(counts, offers=offers, rows=rows):
            gained = sum(sum(o.chances[:n]) for o, n in zip(offers, counts, strict=True))
            return (
                (rows + gained) / TIMES.step[rows + sum(counts)] * (1 if any(counts) else MIN_GAIN)
            )

        every = product(*(range(len(each.chances) + 1) for each in offers))
        best = max(rate(counts) for counts in every if sum(counts) <= room)
        counts = PLANNER.plan(offers, rows, room)
        assert sum(counts) <= room
        assert rate(counts) == pytest.approx(best)


def test_drafts_fall_to_none_as_the_batch_grows():
    counts = [sum(PLANNER.plan([offer(0.9)] * rows, rows, 99)) / rows for rows in (1, 2, 4, 8)]
    assert counts == [4, 3, 1, 0]
    assert [PLANNER.could_gain(rows) for rows in (1, 7, 8, 32, 40)] == [True] * 2 + [False] * 3


def test_a_models_passes_and_its_catching_up_count_against_its_drafts():
    def count(rate, **more):
        return PLANNER.plan([offer(rate, runs_model=True, **more)], 1, 99)[0]

    assert [count(rate) for rate in (0.1, 0.4, 0.7, 0.95)] == [0, 1, 3, 4]
    assert count(0.7, overhead=10) == 0


def test_a_long_context_makes_drafts_dearer_where_each_attends_anew():
    def count(**attention):
        planner = Planner(TIMES._replace(row_attention=0.001, **attention), adaptive=True)
        return planner.plan([offer(0.4, runs_model=True, context=8000)], 1, 99, context=8000)[0]

    assert [count(), count(draft_attention=0.001), count(drafter_attention=0.001)] == [2, 0, 0]


def test_a_trial_goes_to_the_row_that_is_cheapest_to_draft_for():
    offers = [offer(0.1, runs_model=True, overhead=each, is_trial=True) for each in (3, 1, 2)]
    assert PLANNER.plan(offers, 3, 99) == [0, 1, 0]
    assert PLANNER.plan(offers, 3, 0) == [0, 0, 0]


def test_without_adapting_only_room_limits_the_drafts():
    assert Planner(TIMES, adaptive=False).plan([offer(0.01)] * 9, 9, 99) == [3] * 5 + [2] * 4


def test_a_grammar_whose_masks_take_about_a_step_gets_no_drafts():
    step = TIMES.step[1]
    assert [PLANNER.affords_masks(step * share) for share in (0.1, 0.9)] == [True, False]
    assert Planner(TIMES, adaptive=False).affords_masks(9 * step)


def test_each_row_has_its_own_rate_and_a_new_one_starts_from_the_engines():
    acceptance = Acceptance()
    for _ in range(100):
        acceptance.step += 1
        acceptance.record("good", accepted=2, missed=False)
        acceptance.record("bad", accepted=0, missed=True)
    good, new, bad = (acceptance.chances(row, 1)[0] for row in ("good", "new", "bad"))
    assert bad < 0.3 < 0.9 < good
    assert new == pytest.approx(2 / 3, abs=0.01)


def test_a_drafter_that_always_fails_is_tried_again_in_few_steps():
    acceptance, tried = Acceptance(), []
    for acceptance.step in range(20_000):
        offers = [Offer(acceptance.chances("row", 4), True, is_trial=acceptance.needs_trials)]
        if PLANNER.plan(offers, 1, 99)[0]:
            acceptance.record("row", accepted=0, missed=True)
            tried.append(acceptance.step)
    assert tried[-1] > 18_000
    assert len(tried) < 20_000 / 40
