"""The real core, scheduler, drafters and runner over a toy device, in any order of events."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product, takewhile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.engine.core.toy_device import (
    END,
    PAGE,
    POISON,
    SEEN,
    Runner,
    errs_at,
    next_token,
    visible,
)
from tokenloom.engine.adapter import Adapter
from tokenloom.engine.core.step import EngineCore
from tokenloom.engine.limits import Limits, Table
from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.runner.profiler import Profiler
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.scheduler.slots import ALWAYS
from tokenloom.engine.speculation.draft_model import ModelDrafter
from tokenloom.engine.speculation.guesser import Guess
from tokenloom.engine.speculation.host import HostDrafter
from tokenloom.engine.speculation.planner import Planner
from tokenloom.engine.speculation.speculator import Speculator
from tokenloom.engine.speculation.step_times import StepTimes
from tokenloom.engine.stats import EngineStats
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

FULL = Limits(
    **{"max_model_len": 24, "max_num_seqs": 4, "max_num_batched_tokens": 7, "page_size": PAGE},
    **{"pool_sizes": (12,), "token_buckets": (), "row_buckets": (), "prompt_logprobs_rows": 1},
)
ADAPTERS = {name: Adapter({}) for name in "abc"}
# Each pool just holds the longest request.
MODELS = {
    "full": FULL,
    "windows": replace(FULL, tables=(Table(0), Table(0, 3), Table(0, 3)), pool_sizes=(22,)),
    "two pools": replace(FULL, tables=(Table(0, 4), Table(1)), pool_sizes=(6, 12)),
    "only windows": replace(FULL, tables=(Table(0, 1), Table(0, 6)), pool_sizes=(11,)),
    "recurrent": replace(FULL, state_entries=7),
    "few states": replace(FULL, tables=(Table(0, 5),), pool_sizes=(12,), state_entries=2),
    "only recurrent": replace(FULL, tables=(), pool_sizes=(), state_entries=5),
    "longrope": replace(FULL, rotary_switch=9),
}


def alone(limits, request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        if (token := next_token(visible(limits, tokens))) < 0:
            break
        tokens.append(token)
        if token == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt) :]


class Oracle:
    """It guesses from the true reply: rightly, with a slip, or with tokens that end or break it."""

    def __init__(self, limits, share):
        self.limits, self.share, self.rng = limits, share, random.Random(0)

    def guess(self, sequence, count):
        tokens, rng = list(sequence.tokens), self.rng
        for _ in range(rng.randint(0, 2 * count) if rng.random() < self.share else 0):
            right = max(next_token(visible(self.limits, tokens)), 0)
            tokens.append(rng.choice([right] * 12 + [0, END, POISON]))
        guessed = tokens[len(sequence.tokens) :][:count]
        return Guess(guessed, [0.9] * len(guessed))

    def forget(self, sequence):
        assert sequence.finished


class CheckedDrafter(ModelDrafter):
    def settle(self, sequence, drafted, accepted, missed):
        """A draft model that reads the right cache is wrong only where it is meant to be."""
        if missed and not self._limits.rotary_switch:
            tokens = list(sequence.tokens)
            for _ in range(accepted + 1):
                tokens.append(next_token(visible(self._limits, tokens)))
            assert errs_at(len(tokens) - 1) or tokens[-1] < 0
        SEEN["model's"] += accepted
        super().settle(sequence, drafted, accepted, missed)


def speculator_for(scheduler, runner, method, reads_first):
    limits = runner.limits
    times = StepTimes([0, *[1] * limits.max_num_batched_tokens], [0, *[0.1] * limits.max_num_seqs])
    drafters = [HostDrafter(runner, Oracle(limits, 0.9 if method == "guesses" else 0.2))]
    if method == "draft model":
        drafters.append(CheckedDrafter(runner, times, limits.max_model_len, prefix_caching=True))
        drafters[-1].stops_early = reads_first and not limits.state_entries
    planner = Planner(times, adaptive=False)
    return Speculator(scheduler, drafters, planner, shares_cores=reads_first)


class SlowMatcher:
    """It allows every token, and its masks come when the test says so."""

    mask, error, wants_fill, complete, fill_seconds = None, None, False, False, 0

    class grammar:
        validate = None

    def advance(self, token):
        self.mask = np.zeros(1) if token % 3 else None

    def expect(self, drafts, must_hurry):
        """Each draft's mask is that draft, so that the device can check it. It refuses a 5."""
        self.draft_masks = [np.array([each]) for each in takewhile(lambda t: t != 5, drafts)]
        self.mask = np.zeros(1) if drafts[0] % 3 else None
        SEEN["late drafts"] += self.mask is None


class Engine(RuleBasedStateMachine):
    limits, speculation = FULL, None

    def __init__(self):
        super().__init__()
        sizes = (self.limits.max_num_batched_tokens,)
        runner = Runner(
            replace(self.limits, token_buckets=sizes, row_buckets=sizes, adapter_slots=2)
        )
        self.scheduler = Scheduler(runner.limits, EngineStats(), prefix_caching=True)
        speculator = self.speculation and speculator_for(self.scheduler, runner, *self.speculation)
        self.core = EngineCore(self.scheduler, runner, None, None, Profiler(None), speculator)
        self.requests, self.cancelled, self.events = [], set(), defaultdict(list)
        self.matchers, self.core.adapters = [], ADAPTERS

    @rule(
        prompt=st.lists(st.sampled_from([0] * 30 + [1, 1, POISON]), min_size=1, max_size=23),
        wanted=st.integers(1, 23),
        n=st.integers(1, 3),
        cache_salt=st.sampled_from([None, "a"]),
        ignore_eos=st.booleans(),
        guided=st.sampled_from([False, False, True]),
        lora=st.sampled_from([None, None, None, *ADAPTERS]),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
        group=st.sampled_from([None, None, -1]),
    )
    def arrive(self, prompt, wanted, guided=False, lora=None, group=None, **options):
        prepared = PreparedParams(ResolvedParams(**options), Vocabulary(9, 9, frozenset([END])))
        self.requests.append(
            EngineRequest(
                prompt=prompt,
                prepared=prepared,
                lora=lora,
                group=group,
                max_tokens=min(wanted, self.limits.max_model_len - len(prompt)),
            )
        )
        self.core.add(self.requests[-1])
        for sequence in self.core._outputs._unfinished[self.requests[-1].id] if guided else ():
            sequence.matcher, sequence.guided, sequence.examined_until = SlowMatcher(), 1, ALWAYS
            self.matchers.append(sequence.matcher)

    @rule()
    def masks_come(self):
        for matcher in self.matchers:
            matcher.mask = np.zeros(1)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def hang_up(self, data):
        request = data.draw(st.sampled_from(self.requests))
        self.cancelled.add(request.id)
        self.core.abort(request.id)

    @rule(forgets=st.booleans())
    def suspend(self, forgets):
        """As for a pause, or for an update or a sleep, after which the cache holds nothing."""
        self.core.suspend()
        self.core.flush(self.deliver)
        if forgets:
            self.core.reset_prefix_cache()
            self.scheduler.adapter_slots.clear()
            self.core.runner.executor.forget()
        SEEN["suspended"] += any(sequence.admissions for sequence in self.scheduler.waiting)

    @rule(steps=st.integers(1, 12))
    def run(self, steps):
        for _ in range(steps if self.core.busy else 0):
            self.step()

    def deliver(self, events):
        for event in events:
            assert event.request_id not in self.cancelled
            self.events[event.request_id, event.choice].append(event)

    def step(self):
        self.core.step(self.deliver)
        self.every_page_is_free_cached_or_owned_exactly_once()

    @invariant()
    def every_page_is_free_cached_or_owned_exactly_once(self):
        cache, running = self.scheduler.kv_cache, self.scheduler.running
        held = defaultdict(Counter)
        for sequence in running:
            for table, pages in zip(self.limits.tables, sequence.pages, strict=True):
                held[cache.pools[table.pool]].update(filter(None, pages))
                assert sum(map(bool, pages)) <= table.most_pages(24, 7, PAGE)
        if states := cache.states:
            held[states.pool].update([*(g.state.own for g in running), *states._step_entries])
            held[states.pool].update(
                [*states._pinned, *(e for g in running for e in g.state.spares)]
            )
        for pool in cache.all_pools:
            owners = held[pool]
            assert sorted([*pool._free, *pool._evictable, *owners]) == [*range(1, pool.size + 1)]
            assert owners == +Counter(dict(enumerate(pool._ref_counts)))
            assert pool._evictable.keys() <= pool._key_by_page.keys() <= {*pool._evictable, *owners}
        slots = [*(sequence.slot for sequence in running), *self.scheduler.slots.free]
        assert sorted(slots) == list(range(self.limits.max_num_seqs))

    def teardown(self):
        """Every request ends once, as it would alone, within a bounded number of steps."""
        for _ in range(3 * self.limits.max_model_len * sum(r.params.n for r in self.requests)):
            if self.core.busy:
                self.masks_come()
                self.step()
        assert not self.core.busy
        stats = self.scheduler.stats
        assert sum(stats.finished.values()) == sum(r.params.n for r in self.requests)
        for request in (r for r in self.requests if r.id not in self.cancelled):
            for choice in range(request.params.n):
                *earlier, last = events = self.events[request.id, choice]
                assert last.ending and not any(event.ending for event in earlier)
                tokens = [event.token_id for event in events if event.token_id is not None]
                assert tokens == alone(self.limits, request)
        SEEN.update(stats.finished, preemptions=stats.preemptions, hits=stats.prefix_hits)
        drafted = sum(event.drafted for events in self.events.values() for event in events)
        assert drafted <= stats.accepted_tokens
        SEEN.update(accepted=drafted, rejected=stats.draft_tokens - stats.accepted_tokens)
        for drafter in self.core.speculator.drafters[1:] if self.speculation else ():
            assert all(pool.available == pool.size for pool in drafter.cache.all_pools)


@pytest.mark.parametrize("model", MODELS)
def test_any_order_of_arrivals_hang_ups_masks_and_steps(model, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.step.POLL_SECONDS", 0)
    monkeypatch.setattr("tokenloom.engine.scheduler.line.MOST_OVERTAKES", 2)
    monkeypatch.setattr(Engine, "limits", MODELS[model])
    SEEN.clear()
    Engine.TestCase.settings = settings(max_examples=25, stateful_step_count=40)
    Engine.TestCase().runTest()
    assert all(SEEN[kind] for kind in ("late", "abort", "error", "stop", "length", "suspended"))
    assert SEEN["hits"] or model == "few states"
    assert SEEN["preemptions"] or model in ("few states", "only recurrent")


def busy_day(engine):
    """Long replies that overlap, which a few of Hypothesis's examples may not have."""
    rng = random.Random(0)
    for _ in range(45):
        prompt = rng.choices([0, 0, 0, 1], k=rng.randint(1, 9))
        engine.arrive(prompt, 23, guided=rng.random() < 0.5, ignore_eos=rng.random() < 0.8)
        for _ in range(rng.randint(0, 36)):
            engine.run(1)
            if rng.random() < 0.7:
                engine.masks_come()
    engine.teardown()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "speculation", [*product(["guesses", "draft model"], [False, True])], ids=str
)
def test_any_order_of_those_with_drafts(model, speculation, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.step.POLL_SECONDS", 0)
    monkeypatch.setattr("tokenloom.engine.scheduler.scheduler.SNAPSHOT_TOKENS", 8)
    entries = MODELS[model].state_entries
    limits = replace(MODELS[model], max_drafts=3, state_entries=entries and entries + 1)
    monkeypatch.setattr(Engine, "limits", limits)
    monkeypatch.setattr(Engine, "speculation", speculation)
    SEEN.clear()
    busy_day(Engine())
    Engine.TestCase.settings = settings(max_examples=6, stateful_step_count=40)
    Engine.TestCase().runTest()
    assert {"accepted", "rejected", "late drafts", "stop", "length"} <= set(+SEEN)
    assert SEEN["moved back"] or speculation[1]  # a step was dispatched before the last was read
    assert bool(SEEN["stopped early"]) == (speculation == ("draft model", True) and not entries)
    assert SEEN["model's"] or speculation[0] == "guesses"


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_a_stream_of_short_ones():
    engine = Engine()
    for step in range(60):
        engine.arrive([0] * 23 if step == 5 else [1, step % 7], 6, ignore_eos=True)
        engine.step()
    assert engine.events[engine.requests[5].id, 0][-1].ending.finish_reason == "length"
    assert len(engine.scheduler.waiting) > 10


def cached_tokens_of(engine, *prompts, wanted=1, n=1):
    """Runs these together, and returns the replies and where each choice began computing."""
    computed, forward = [], engine.core.runner.forward
    engine.core.runner.forward = lambda chunks: (computed.extend(chunks), forward(chunks))
    for prompt in prompts:
        engine.arrive(prompt, wanted, n=n, ignore_eos=True)
    engine.teardown()
    requests = engine.requests[-len(prompts) :]
    starts = {}
    for chunk in computed:
        starts.setdefault(chunk.sequence, chunk.start)
    return [alone(engine.limits, request) for request in requests], list(starts.values())


@pytest.fixture
def recurrent(monkeypatch):
    roomy = replace(FULL, pool_sizes=(99,), state_entries=12, max_num_batched_tokens=64)
    monkeypatch.setattr(Engine, "limits", roomy)
    return Engine()


def test_choices_share_a_snapshot_near_their_prompts_end(recurrent):
    assert cached_tokens_of(recurrent, [0] * 15, n=3)[1] == [0, 10, 10]


def test_a_snapshot_is_taken_where_prompts_branch(recurrent):
    prompts = [[0] * 7 + [own] * 12 for own in (1, 2, 3, 4)]
    assert cached_tokens_of(recurrent, *prompts)[1] == [0, 0, 6, 6]


def test_a_next_turn_starts_from_the_reply_or_else_from_the_prompt(recurrent):
    prompt = [0] * 8 + [1, 2]
    (reply,), _ = cached_tokens_of(recurrent, prompt, wanted=8)
    assert cached_tokens_of(recurrent, prompt + reply + [3])[1] == [16]
    assert cached_tokens_of(recurrent, prompt[:-2] + [3] * 9)[1] == [6]


def test_a_reply_made_of_drafts_leaves_a_snapshot_for_the_next_turn(recurrent, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.scheduler.scheduler.SNAPSHOT_TOKENS", 8)
    monkeypatch.setattr(Engine, "limits", replace(Engine.limits, max_drafts=3))
    monkeypatch.setattr(Engine, "speculation", ("draft model", False))
    engine, prompt = Engine(), [0] * 8 + [1, 2]
    (reply,), _ = cached_tokens_of(engine, prompt, wanted=8)
    assert engine.scheduler.stats.accepted_tokens
    assert cached_tokens_of(engine, prompt + reply + [3])[1] == [16]


def test_a_long_reply_leaves_one_snapshot_of_its_own(recurrent):
    cached_tokens_of(recurrent, [0] * 6, wanted=18)
    assert len(recurrent.scheduler.kv_cache.states.pool._key_by_page) == 2


def test_shared_snapshots_outlast_more_requests_than_there_are_entries(monkeypatch):
    crowded = replace(FULL, pool_sizes=(200,), state_entries=4, max_num_seqs=8)
    monkeypatch.setattr(Engine, "limits", replace(crowded, max_num_batched_tokens=64))
    prompts = [[0] * 8 + [1 + n % 6, 1 + n // 6] * 4 for n in range(30)]
    assert cached_tokens_of(Engine(), *prompts, wanted=7)[1] == [0, 0] + [8] * 28
    assert cached_tokens_of(Engine(), [0] * 15, wanted=8, n=12)[1] == [0] + [10] * 11
