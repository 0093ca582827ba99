"""The scheduler against a model of the cache, where each place holds the prefix that wrote it."""

import random
from itertools import chain

import pytest

from tokenloom.engine.limits import Limits
from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.scheduler.sequence import Request, Sequence
from tokenloom.engine.stats import EngineStats
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

PAGE = 2
LIMITS = Limits(
    max_model_len=24,
    max_num_seqs=4,
    max_num_batched_tokens=7,
    page_size=PAGE,
    pool_sizes=(12,),
    token_buckets=(),
    row_buckets=(),
    prompt_logprobs_rows=1,
)


def new_request(prompt, max_tokens):
    prepared = PreparedParams(ResolvedParams(), Vocabulary(2, 2))
    return Request(EngineRequest(prompt=prompt, prepared=prepared, max_tokens=max_tokens))


def new_sequence(rng):
    prompt = rng.choices([0, 1], [9, 1], k=rng.randint(1, 12))  # so that prefixes are shared
    return Sequence(new_request(prompt, rng.randint(1, 12)), 0)


@pytest.mark.parametrize("seed", range(10))
def test_every_token_reads_its_own_prefix_and_every_page_comes_back(seed):
    rng, stats = random.Random(seed), EngineStats()
    scheduler = Scheduler(LIMITS, stats, prefix_caching=True)
    arrivals, live, drawn, cache = [new_sequence(rng) for _ in range(150)], [], {}, {}

    def place(sequence, position):
        return sequence.pages[0][position // PAGE], position % PAGE

    for _ in range(5000):
        while arrivals and rng.random() < 0.25:
            live.append(arrivals.pop())
            scheduler.add(live[-1])
        if live and rng.random() < 0.05:
            scheduler.release(rng.choice(live))

        chunks = scheduler.schedule().chunks
        assert sum(chunk.size for chunk in chunks) <= LIMITS.max_num_batched_tokens
        known = {g: g.tokens + ([drawn[g]] if g in drawn else []) for g, *_ in chunks}
        for sequence, start, size, _ in chunks:
            for position in range(start, start + size):
                cache[place(sequence, position)] = known[sequence][: position + 1]
        for sequence, start, size, _ in chunks:
            for position in range(start + size):
                assert cache[place(sequence, position)] == known[sequence][: position + 1]

        scheduler.slots.land(1)
        for sequence, token in drawn.items():  # as the engine does, one step late
            sequence.tokens.append(token)
            if not sequence.finished and len(sequence.tokens) == sequence.max_length:
                scheduler.release(sequence)
        drawn = {c.sequence: int(rng.random() < 0.1) for c in chunks if c.samples}
        drawn = {sequence: token for sequence, token in drawn.items() if not sequence.finished}
        for sequence in drawn:
            sequence.in_flight = sequence.decoding = 1
        live = [sequence for sequence in live if not sequence.finished]
        held = {page for sequence in live for page in chain(*sequence.pages)}
        assert len(held) + scheduler.kv_cache.pools[0].available == LIMITS.pool_sizes[0]

    assert not arrivals
    assert not live
    assert stats.preemptions
    assert stats.prefix_hits


def test_a_choice_copies_its_prompt_only_once_it_runs():
    scheduler = Scheduler(LIMITS, EngineStats(), prefix_caching=True)
    request = new_request([1], 1)
    for choice in range(LIMITS.max_num_seqs + 2):
        scheduler.add(Sequence(request, choice))
    scheduler.schedule()
    assert [g.tokens is request.prompt for g in scheduler.running] == [False] * LIMITS.max_num_seqs
    assert [g.tokens is request.prompt for g in scheduler.waiting] == [True] * 2
