"""Which replica gets a request."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tokenloom.server.replicas.router import Router

PAGE, SYSTEM = 4, [7] * 40


def route(router, prompt, loads, salt=None, lora=None):
    request = SimpleNamespace(prompt=prompt, lora=lora, params=SimpleNamespace(cache_salt=salt))
    return router.choose(router.page_hashes(request), loads)


def test_a_shared_system_prompt_spreads_and_each_conversation_stays():
    rng, router, loads = (
        random.Random(0),
        Router(PAGE, 10_000, 32),
        Counter(dict.fromkeys("abcd", 0)),
    )
    prompts = [SYSTEM + rng.choices(range(99), k=9) for _ in range(64)]
    homes = []
    for prompt in prompts:
        homes.append(route(router, prompt, loads))
        loads[homes[-1]] += 1
    assert max(loads.values()) - min(loads.values()) <= 2
    for _ in range(5):
        for prompt, home in zip(prompts, homes, strict=True):
            prompt += rng.choices(range(99), k=9)
            assert route(router, prompt, {name: rng.randint(10, 22) for name in loads}) == home


def test_a_conversation_leaves_a_replica_that_is_far_busier():
    router = Router(PAGE, 100, 32)
    assert route(router, SYSTEM, {"a": 0, "b": 1}) == "a"
    assert route(router, SYSTEM + [1] * 8, {"a": 40, "b": 1}) == "b"


@pytest.mark.parametrize("other", [{"salt": "x"}, {"lora": "x"}])
def test_prefixes_that_the_cache_keeps_apart_draw_nothing(other):
    router = Router(PAGE, 100, 32)
    route(router, SYSTEM, {"a": 0, "b": 1})
    assert route(router, SYSTEM, {"a": 1, "b": 0}, **other) == "b"
    assert route(router, SYSTEM, {"a": 1, "b": 0}) == "a"


def test_it_remembers_no_more_than_a_cache_holds():
    router = Router(PAGE, 20, 32)
    for prompt in SYSTEM, [1] * 40, [2] * 40:
        route(router, prompt, {"a": 0})
    assert route(router, SYSTEM, {"a": 1, "b": 0}) == "b"
