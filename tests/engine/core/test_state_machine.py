"""The real core, scheduler and pages over a toy device, under any order of events.

The device keeps a paged cache of token ids, and its next token is a hash of all that a row reads
there. So a page that is wrong, stale or another salt's changes the output.
"""

from collections import Counter, defaultdict

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tokenloom.engine.core.step import EngineCore
from tokenloom.engine.limits import Limits
from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.runner.profiler import Profiler
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.stats import EngineStats
from tokenloom.sampling.ops.sampler import Failure, Sampled
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

PAGE, END, POISON = 2, 7, 8
SIZES = {
    "max_model_len": 24,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 7,
    "page_size": PAGE,
    "num_pages": 12,
}
LIMITS = Limits(**SIZES, token_buckets=(), row_buckets=(), prompt_logprobs_rows=1)
SEEN = Counter()


def next_token(tokens):
    return int(Failure.NON_FINITE_LOGITS) if POISON in tokens else hash(tuple(tokens)) % 61 % 8


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens and POISON not in tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt) :]


class Device:
    limits = LIMITS

    def __init__(self):
        self.cache, self.last, self.next = {}, {}, {}

    def admit(self, sequence):
        pass

    def forward(self, chunks):
        assert sum(chunk.size for chunk in chunks) <= LIMITS.max_num_batched_tokens
        for g, start, size, _ in chunks:
            for p in range(start, start + size):
                token = self.last[g.slot] if g.in_flight else g.tokens[p]
                self.cache[g.pages[p // PAGE], p % PAGE] = g.request.params.cache_salt, token
        for g, start, size, _ in chunks:
            read = [self.cache[g.pages[p // PAGE], p % PAGE] for p in range(start + size)]
            assert {salt for salt, _ in read} == {g.request.params.cache_salt}
            self.next[g.slot] = next_token([token for _, token in read])

    def sample(self, pairs, masks):
        self.last |= {slot: self.next[slot] for _, slot in pairs}
        return Sampled(np.array([self.last[slot] for _, slot in pairs]), None, None, None)


class Engine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(LIMITS, EngineStats(), prefix_caching=True)
        self.core = EngineCore(self.scheduler, Device(), None, None, Profiler(None))
        self.requests, self.cancelled, self.events = [], set(), defaultdict(list)

    @rule(
        prompt=st.lists(st.sampled_from([0] * 30 + [1, 1, POISON]), min_size=1, max_size=23),
        wanted=st.integers(1, 23),
        n=st.integers(1, 3),
        cache_salt=st.sampled_from([None, "a"]),
        ignore_eos=st.booleans(),
    )
    def arrive(self, prompt, wanted, **options):
        prepared = PreparedParams(ResolvedParams(**options), Vocabulary(9, 9, frozenset([END])))
        self.requests.append(
            EngineRequest(
                prompt=prompt,
                prepared=prepared,
                max_tokens=min(wanted, LIMITS.max_model_len - len(prompt)),
            )
        )
        self.core.add(self.requests[-1])

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def hang_up(self, data):
        request = data.draw(st.sampled_from(self.requests))
        self.cancelled.add(request.id)
        self.core.abort(request.id)

    @rule(steps=st.integers(1, 12))
    def run(self, steps):
        for _ in range(steps if self.core.busy else 0):
            self.step()

    def step(self):
        def deliver(events):
            for event in events:
                assert event.request_id not in self.cancelled
                self.events[event.request_id, event.choice].append(event)

        self.core.step(deliver)
        self.every_page_is_free_cached_or_owned_exactly_once()

    @invariant()
    def every_page_is_free_cached_or_owned_exactly_once(self):
        pool, running = self.scheduler.kv_cache.pool, self.scheduler.running
        owners = Counter(page for sequence in running for page in sequence.pages)
        assert sorted([*pool._free, *pool._evictable, *owners]) == list(range(1, pool.size + 1))
        assert owners == +Counter(dict(enumerate(pool._ref_counts)))
        assert pool._evictable.keys() <= pool._key_by_page.keys() <= {*pool._evictable, *owners}
        slots = [*(sequence.slot for sequence in running), *self.scheduler._free_slots]
        assert sorted(slots) == list(range(LIMITS.max_num_seqs))

    def teardown(self):
        """Every request ends once, as it would alone, within a bounded number of steps."""
        for _ in range(3 * 2 * LIMITS.max_model_len * len(self.requests)):
            if self.core.busy:
                self.step()
        assert not self.core.busy
        stats = self.scheduler.stats
        assert sum(stats.finished.values()) == sum(r.params.n for r in self.requests)
        for request in (r for r in self.requests if r.id not in self.cancelled):
            for choice in range(request.params.n):
                *earlier, last = events = self.events[request.id, choice]
                assert last.finish_reason and not any(event.finish_reason for event in earlier)
                assert [token.id for e in events for token in e.tokens] == alone(request)
        SEEN.update(stats.finished, preemptions=stats.preemptions, hits=stats.prefix_hits)


def test_any_order_of_arrivals_hang_ups_and_steps(monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.step.POLL_SECONDS", 0)
    Engine.TestCase.settings = settings(max_examples=60, stateful_step_count=40)
    Engine.TestCase().runTest()
    assert all(SEEN[kind] for kind in ("preemptions", "hits", "abort", "error", "stop", "length"))


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_a_stream_of_short_ones():
    engine = Engine()
    for step in range(60):
        engine.arrive([0] * 23 if step == 5 else [1, step % 7], 6, ignore_eos=True)
        engine.step()
    assert engine.events[engine.requests[5].id, 0][-1].finish_reason == "length"
    assert len(engine.scheduler.waiting) > 10
