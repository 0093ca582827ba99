"""Who runs when, over the toy device. Each test's teardown checks that no token has changed."""

from dataclasses import replace
from itertools import count

import pytest

from tests.engine.core.test_state_machine import FULL, Engine
from tokenloom.engine.scheduler.line import MOST_OVERTAKES

ROOMY = replace(FULL, max_model_len=400, pool_sizes=(900,), max_num_batched_tokens=8)
A_FEW_STEPS = 4
SHORT, LIST = [1, 2, 3], -1  # a prompt, and a group


class Fair(Engine):
    def every_page_is_free_cached_or_owned_exactly_once(self):
        """The state machine checks that, for its own limits."""

    def send(self, prompt, wanted, **options):
        self.arrive(prompt, wanted, ignore_eos=True, **options)
        return self.requests[-1]

    def tokens(self, request):
        return sum(len(self.events[request.id, choice]) for choice in range(request.params.n))

    def steps_until_it_starts(self, request, meanwhile=lambda: None):
        for steps in range(2000):
            if self.tokens(request):
                return steps
            meanwhile()
            self.step()
        raise AssertionError("it starved")

    def slots_of(self, request):
        return sum(each.request.id == request.id for each in self.scheduler.running)


@pytest.fixture
def start(monkeypatch):
    engines = []

    def start(**limits):
        monkeypatch.setattr(Fair, "limits", replace(ROOMY, **limits))
        engines.append(Fair())
        return engines[-1]

    yield start
    for engine in engines:
        engine.teardown()


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_num_batched_tokens": 4}, {"state_entries": 4}, {"pool_sizes": (30,)}],
    ids=["slots", "decodes fill the step", "states", "pages"],
)
def test_a_short_request_starts_at_once_beside_many_choices(start, limits):
    engine = start(**limits)
    engine.send([0] * 4, 40, n=8)
    engine.run(12)
    assert engine.scheduler.waiting
    steps = engine.steps_until_it_starts(engine.send(SHORT, 2))
    assert steps <= A_FEW_STEPS + len(SHORT) * ("max_num_batched_tokens" in limits)


@pytest.mark.parametrize(("length", "wanted"), [(3, 20), (3, 1), (30, 1)])
def test_and_beside_a_list_of_prompts(start, length, wanted):
    engine = start()
    for index in range(40):
        engine.send([index % 7, index // 7] + [0] * length, wanted, group=LIST)
    engine.run(6)
    assert engine.steps_until_it_starts(engine.send(SHORT, 2)) <= A_FEW_STEPS


def test_two_large_requests_get_half_of_the_slots_each(start):
    engine = start()
    first = engine.send([0] * 4, 30, n=6)
    engine.run(5)
    second = engine.send([1] * 4, 30, n=6)
    engine.run(A_FEW_STEPS)
    preemptions = engine.scheduler.stats.preemptions
    engine.run(10)
    assert (engine.slots_of(first), engine.slots_of(second)) == (2, 2)
    assert engine.scheduler.stats.preemptions == preemptions == 2


def test_single_requests_keep_their_order_and_preempt_nobody(start):
    engine = start()
    requests = [engine.send([index % 7, index // 7], 5) for index in range(20)]
    for request, later in zip(requests, requests[4:], strict=False):
        engine.steps_until_it_starts(later)
        assert engine.tokens(request)
    assert not engine.scheduler.stats.preemptions


def test_a_short_prompt_passes_long_ones_which_keep_half_of_each_step(start):
    engine = start()
    long, _ = (engine.send([first] + [0] * 96, 1) for first in (4, 5))
    engine.run(2)
    assert engine.steps_until_it_starts(engine.send(SHORT, 2)) <= 2
    steps = engine.steps_until_it_starts(long, lambda: engine.send(SHORT, 1))
    assert steps <= 96 / 3  # half of the budget, less a decode's share


def test_priority_orders_the_line_and_takes_a_slot_from_a_less_urgent_request(start):
    engine = start()
    running = [engine.send([index], 30, priority=int(index == 1)) for index in range(4)]
    engine.run(3)
    later, usual = engine.send([5], 3, priority=2), engine.send([6], 20, priority=1)
    assert engine.steps_until_it_starts(engine.send(SHORT, 20, priority=-1)) <= A_FEW_STEPS
    assert [engine.slots_of(request) for request in running] == [1, 0, 1, 1]
    engine.steps_until_it_starts(usual)
    admitted = [each.request.id for each in engine.scheduler.running]
    assert later.id not in admitted[: admitted.index(usual.id)]


def test_a_stream_of_urgent_requests_starves_nothing(start):
    engine = start()

    def flood():
        while len(engine.scheduler.waiting) < 6:
            engine.send([1], 2, priority=-1)

    flood()
    lowly = engine.send([0] * 20, 30, priority=5)
    steps = engine.steps_until_it_starts(lowly, flood)
    assert MOST_OVERTAKES / 4 < steps < 2 * MOST_OVERTAKES
    for _ in range(30):
        flood()
        engine.step()
    assert engine.tokens(lowly) == 30


def test_a_request_that_waits_for_an_adapter_holds_up_no_other_and_gets_its_turn(start):
    engine = start()
    for name in "ab":
        engine.send([0], 10, lora=name)
    waiter = engine.send([0], 2, lora="c")
    assert engine.steps_until_it_starts(engine.send(SHORT, 1)) <= A_FEW_STEPS
    assert not engine.tokens(waiter)

    def others():
        for name in "ab":
            engine.send([0], 3, lora=name)

    assert engine.steps_until_it_starts(waiter, others) < 15


def test_a_short_prompt_passes_any_number_of_long_ones(start):
    engine = start()
    for index in range(45):
        engine.send([index % 7, index // 7] + [0] * 30, 1)
    engine.run(1)
    assert engine.steps_until_it_starts(engine.send(SHORT, 2)) <= A_FEW_STEPS


def test_and_one_that_waits_for_room_in_the_cache(start):
    engine = start(pool_sizes=(60,))
    engine.send([0] * 50, 60)
    engine.run(10)
    waiting = engine.send([1] * 80, 1)
    engine.run(2)
    assert engine.steps_until_it_starts(engine.send(SHORT, 2)) <= A_FEW_STEPS
    assert not engine.tokens(waiting)


def test_a_prompt_that_bursts_of_urgent_requests_keep_interrupting_is_read_in_the_end(start):
    engine, steps = start(), count()
    engine.scheduler.kv_cache.prefix_caching = False

    def burst():
        for index in range(4 * (next(steps) % 12 == 0)):
            engine.send([index], 4)

    assert engine.steps_until_it_starts(engine.send([0] * 100, 1, priority=1), burst) < 150
