"""The scheduler against a model of the cache, where each place holds the prefix that wrote it."""

import random

import pytest

from tokenloom.engine.limits import Limits
from tokenloom.engine.request import Generation, Request
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.stats import Stats
from tokenloom.sampling.defaults import Resolved
from tokenloom.sampling.rows import Recipe, Vocabulary

PAGE = 2
LIMITS = Limits(
    context=24,
    slots=4,
    step_tokens=7,
    page_size=PAGE,
    pages=12,
    token_buckets=(),
    row_buckets=(),
    score_rows=1,
)


def new_generation(rng):
    prompt = rng.choices([0, 1], [9, 1], k=rng.randint(1, 12))  # so that prefixes are shared
    request = Request(prompt, Recipe(Resolved(), Vocabulary(2, 2)), rng.randint(1, 12))
    return Generation(request, 0)


@pytest.mark.parametrize("seed", range(10))
def test_every_token_reads_its_own_prefix_and_every_page_comes_back(seed):
    rng, stats = random.Random(seed), Stats()
    scheduler = Scheduler(LIMITS, stats, prefix_caching=True)
    arrivals, live, drawn, cache = [new_generation(rng) for _ in range(150)], [], {}, {}

    def place(generation, position):
        return generation.pages[position // PAGE], position % PAGE

    for _ in range(5000):
        while arrivals and rng.random() < 0.25:
            live.append(arrivals.pop())
            scheduler.add(live[-1])
        if live and rng.random() < 0.05:
            scheduler.release(rng.choice(live))

        chunks = scheduler.schedule().chunks
        assert sum(chunk.size for chunk in chunks) <= LIMITS.step_tokens
        known = {g: g.tokens + ([drawn[g]] if g in drawn else []) for g, *_ in chunks}
        for generation, start, size, _ in chunks:
            for position in range(start, start + size):
                cache[place(generation, position)] = known[generation][: position + 1]
        for generation, start, size, _ in chunks:
            for position in range(start + size):
                assert cache[place(generation, position)] == known[generation][: position + 1]

        for generation, token in drawn.items():  # as the engine does, one step late
            generation.in_flight = 0
            generation.tokens.append(token)
            if not generation.finished and len(generation.tokens) == generation.max_length:
                scheduler.release(generation)
        drawn = {c.generation: int(rng.random() < 0.1) for c in chunks if c.draws}
        for generation in drawn:
            generation.in_flight = 1
        live = [generation for generation in live if not generation.finished]
        held = {page for generation in live for page in generation.pages}
        assert len(held) + scheduler.pool.available == LIMITS.pages

    assert not arrivals
    assert not live
    assert stats.preemptions
    assert stats.prefix_hits


def test_a_choice_copies_its_prompt_only_once_it_runs():
    scheduler = Scheduler(LIMITS, Stats(), prefix_caching=True)
    request = Request([1], Recipe(Resolved(), Vocabulary(2, 2)), 1)
    for choice in range(LIMITS.slots + 2):
        scheduler.add(Generation(request, choice))
    scheduler.schedule()
    assert [g.tokens is request.prompt for g in scheduler.running] == [False] * LIMITS.slots
    assert [g.tokens is request.prompt for g in scheduler.waiting] == [True] * 2
