"""The real core, scheduler, pages and packed batch over a toy device, under any order of events.

The device keeps token ids in its pages, and whole prefixes as its recurrent state. Its next token
is a hash of all that a row reads there. So a page or a state that is wrong, stale, applied twice or
another salt's changes the output.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tokenloom.engine.core.step import EngineCore
from tokenloom.engine.limits import Limits, Table
from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.runner.input_batch import FROM_DEVICE, HELD, fields, pack_step
from tokenloom.engine.runner.profiler import Profiler
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.stats import EngineStats
from tokenloom.sampling.ops.sampler import Failure, Sampled
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

PAGE, END, POISON = 2, 7, 8
FULL = Limits(
    **{"max_model_len": 24, "max_num_seqs": 4, "max_num_batched_tokens": 7, "page_size": PAGE},
    **{"pool_sizes": (12,), "token_buckets": (), "row_buckets": (), "prompt_logprobs_rows": 1},
)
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
SEEN = Counter()


def visible(limits, tokens):
    """What each layer should read, as (token, its rotation)."""
    long = len(tokens) > (limits.rotary_switch or len(tokens))
    windows = [table.window for table in limits.tables] + [None] * bool(limits.state_entries)
    return [[(token, long) for token in tokens[-(window or 0) :]] for window in windows]


def next_token(read):
    if any(token == POISON for layer in read for token, _ in layer):
        return int(Failure.NON_FINITE_LOGITS)
    return hash(tuple(map(tuple, read))) % 61 % 8


def alone(limits, request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        if (token := next_token(visible(limits, tokens))) < 0:
            break
        tokens.append(token)
        if token == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt) :]


class Device:
    def __init__(self, limits):
        self.limits, self.cache, self.states = limits, {}, {}
        self.tables, self.salts, self.last, self.hidden, self.held = {}, {}, {}, {}, {}

    def admit(self, sequence):
        self.tables[sequence.slot] = [dict(enumerate(pages)) for pages in sequence.pages]
        self.salts[sequence.slot] = sequence.request.params.cache_salt

    def forward(self, chunks):
        limits = self.limits
        batch = fields(pack_step(chunks, limits, limits.max_num_batched_tokens), limits)
        starts, slots = batch.query_starts, batch.token_slots
        rows = [range(starts[row], starts[row + 1]) for row in range(batch.counts[0])]
        ids = [
            self.last[s] if t == FROM_DEVICE else t for t, s in zip(batch.ids, slots, strict=True)
        ]
        written = [
            (int(ids[i]), bool(limits.rotary_switch and batch.long[i]), self.salts[slots[i]])
            for i in range(starts[-1])
        ]
        read = [[] for _ in rows]
        for index, table in enumerate(limits.tables):  # one layer after another
            for i, page in enumerate(batch.write_pages[index, : starts[-1]]):
                self.tables[slots[i]][index][batch.positions[i] // PAGE] = page
                self.cache[table.pool, page, batch.positions[i] % PAGE] = index, written[i]
            for row, tokens in enumerate(rows):
                pages, window = self.tables[slots[tokens[0]]][index], table.window or 99
                first, last = batch.positions[[tokens[0], tokens[-1]]]
                places = range(max(first - window + 1, 0), last + 1)
                found = [self.cache[table.pool, pages[p // PAGE], p % PAGE] for p in places]
                assert {writer for writer, _ in found} == {index}
                read[row].append([each for _, each in found[-window:]])
        if limits.state_entries:
            self.recur(batch, rows, written, read)
        self.hidden = {}
        for tokens, layers in zip(rows, read, strict=True):
            assert {salt for layer in layers for *_, salt in layer} == {written[tokens[0]][2]}
            self.hidden[tokens[-1]] = next_token([[each[:2] for each in one] for one in layers])

    def recur(self, batch, rows, written, read):
        """A kernel runs the rows in any order, so they must keep out of each other's entries."""
        sources = batch.read_entries[: len(rows)].tolist()
        targets = [entry for entry in batch.write_entries if entry]
        assert len(set(targets)) == len(targets)
        for tokens, source, layers in zip(rows, sources, read, strict=True):
            own = batch.write_entries[tokens[-1]]
            assert own
            assert source not in targets or (source == own and sources.count(source) == 1)
            state = self.states[source] if source else []
            for i in tokens:
                self.states[batch.write_entries[i]] = state = [*state, written[i]]
            layers.append(state)

    def forward_is_done(self):
        return True

    def hold(self, pairs):
        self.held |= {slot: self.hidden[index] for index, slot in pairs}
        SEEN["late"] += len(pairs)

    def sample(self, pairs, masks):
        self.last |= {s: self.held[s] if i == HELD else self.hidden[i] for i, s in pairs}
        return Sampled(np.array([self.last[slot] for _, slot in pairs]), None, None, None)


class SlowMatcher:
    """It allows every token, and its masks come when the test says so."""

    mask, error, wants_fill, complete = None, None, False, False

    class grammar:
        validate = None

    def advance(self, token):
        self.mask = None


class Engine(RuleBasedStateMachine):
    limits = FULL

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(self.limits, EngineStats(), prefix_caching=True)
        self.core = EngineCore(self.scheduler, Device(self.limits), None, None, Profiler(None))
        self.requests, self.cancelled, self.events = [], set(), defaultdict(list)
        self.matchers = []

    @rule(
        prompt=st.lists(st.sampled_from([0] * 30 + [1, 1, POISON]), min_size=1, max_size=23),
        wanted=st.integers(1, 23),
        n=st.integers(1, 3),
        cache_salt=st.sampled_from([None, "a"]),
        ignore_eos=st.booleans(),
        guided=st.sampled_from([False, False, True]),
    )
    def arrive(self, prompt, wanted, guided=False, **options):
        prepared = PreparedParams(ResolvedParams(**options), Vocabulary(9, 9, frozenset([END])))
        self.requests.append(
            EngineRequest(
                prompt=prompt,
                prepared=prepared,
                max_tokens=min(wanted, self.limits.max_model_len - len(prompt)),
            )
        )
        self.core.add(self.requests[-1])
        for sequence in list(self.scheduler.waiting)[-prepared.params.n :] if guided else ():
            sequence.matcher = SlowMatcher()
            self.matchers.append(sequence.matcher)

    @rule()
    def masks_come(self):
        for matcher in self.matchers:
            matcher.mask = np.zeros(0)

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
        cache, running = self.scheduler.kv_cache, self.scheduler.running
        held = defaultdict(Counter)
        for sequence in running:
            for table, pages in zip(self.limits.tables, sequence.pages, strict=True):
                held[cache.pools[table.pool]].update(filter(None, pages))
                assert sum(map(bool, pages)) <= table.most_pages(24, 7, PAGE)
        if states := cache.states:
            held[states.pool].update([*(g.state.own for g in running), *states._step_entries])
            held[states.pool].update(list(states._pinned))
        for pool in cache.all_pools:
            owners = held[pool]
            assert sorted([*pool._free, *pool._evictable, *owners]) == [*range(1, pool.size + 1)]
            assert owners == +Counter(dict(enumerate(pool._ref_counts)))
            assert pool._evictable.keys() <= pool._key_by_page.keys() <= {*pool._evictable, *owners}
        slots = [*(sequence.slot for sequence in running), *self.scheduler._free_slots]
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
                assert last.finish_reason and not any(event.finish_reason for event in earlier)
                assert [token.id for e in events for token in e.tokens] == alone(
                    self.limits, request
                )
        SEEN.update(stats.finished, preemptions=stats.preemptions, hits=stats.prefix_hits)


@pytest.mark.parametrize("model", MODELS)
def test_any_order_of_arrivals_hang_ups_masks_and_steps(model, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.step.POLL_SECONDS", 0)
    monkeypatch.setattr(Engine, "limits", MODELS[model])
    SEEN.clear()
    Engine.TestCase.settings = settings(max_examples=25, stateful_step_count=40)
    Engine.TestCase().runTest()
    assert all(SEEN[kind] for kind in ("late", "abort", "error", "stop", "length"))
    assert SEEN["hits"] or model == "few states"
    assert SEEN["preemptions"] or model in ("few states", "only recurrent")


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_a_stream_of_short_ones():
    engine = Engine()
    for step in range(60):
        engine.arrive([0] * 23 if step == 5 else [1, step % 7], 6, ignore_eos=True)
        engine.step()
    assert engine.events[engine.requests[5].id, 0][-1].finish_reason == "length"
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


def test_a_long_reply_leaves_one_snapshot_of_its_own(recurrent):
    cached_tokens_of(recurrent, [0] * 6, wanted=18)
    assert len(recurrent.scheduler.kv_cache.states.pool._key_by_page) == 2


def test_shared_snapshots_outlast_more_requests_than_there_are_entries(monkeypatch):
    crowded = replace(FULL, pool_sizes=(200,), state_entries=4, max_num_seqs=8)
    monkeypatch.setattr(Engine, "limits", replace(crowded, max_num_batched_tokens=64))
    prompts = [[0] * 8 + [1 + n % 6, 1 + n // 6] * 4 for n in range(30)]
    assert cached_tokens_of(Engine(), *prompts, wanted=7)[1] == [0, 0] + [8] * 28
    assert cached_tokens_of(Engine(), [0] * 15, wanted=8, n=12)[1] == [0] + [10] * 11
