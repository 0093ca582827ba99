"""How layers' state is arranged into pools and tables, and how memory is shared among the pools."""

import random
from collections import Counter

import pytest

from tokenloom.engine.architecture.state import PagedState, RecurrentState
from tokenloom.engine.limits import Table, pages_by_pool
from tokenloom.engine.runner.cache_layout import arrange_cache
from tokenloom.engine.runner.cache_size import CacheCosts, size_cache

RECURRENT = RecurrentState(())


def paged(window=None, size=8, **more):
    return PagedState(heads=2, kv_heads=1, head_size=size, window=window, **more)


@pytest.mark.parametrize("seed", range(30))
def test_no_two_layers_write_one_place_and_each_has_its_own_window_and_shape(seed):
    rng = random.Random(seed)
    kinds = rng.sample([paged(), paged(5), paged(9), paged(size=16), paged(5, 16), RECURRENT], 3)
    states = [paged(5), *rng.choices(kinds, [1, 2, 5], k=rng.randint(1, 70))]
    cache = arrange_cache([*states, paged(5, shared_from=0)])
    *places, reader = cache.places
    assert reader == places[0]
    homes = [(place.buffer, cache.plans[place.plan].table) for place in places]
    assert len(set(homes)) == len(states)
    for state, (buffer, table) in zip(states, homes, strict=True):
        held, pool = cache.buffers[buffer]
        if state is RECURRENT:
            assert (held, pool, table) == (RECURRENT, None, None)
        else:
            assert (held.head_size, cache.tables[table]) == (state.head_size, (pool, state.window))
    buffers = Counter(buffer.pool for buffer in cache.buffers)
    room = sum(buffers[table.pool] for table in cache.tables)
    assert room <= 1.15 * sum(state is not RECURRENT for state in states)


def test_gemma_3s_local_and_global_layers_draw_on_one_pool():
    cache = arrange_cache([paged(1024 if (layer + 1) % 6 else None) for layer in range(62)])
    assert len(cache.buffers) == 10
    assert Counter(cache.tables) == {Table(0, 1024): 6, Table(0, None): 1}


# Like Gemma 4, whose windowed layers have wider pages, and like Qwen3.5.
TWO_SHAPES = CacheCosts((Table(0, 64), Table(1)), 4, (4000, 400), 0, 1100)
HYBRID = CacheCosts((Table(0),), 4, (400,), 50_000, 100)


def sized(costs, budget, **changes):
    settings = {"tokens": None, "context": 4096, "promised": False, "longest": 4096}
    return size_cache(costs, budget, **settings | {"slots": 999, "chunk": 32} | changes)


@pytest.mark.parametrize("costs", [TWO_SHAPES, HYBRID])
@pytest.mark.parametrize("length", [4, 64, 500, 4096])
def test_requests_of_any_length_get_about_half_of_the_memory_or_more(costs, length):
    size = sized(costs, budget := 10**7)
    assert 0.99 * budget < size.bytes <= budget
    needs = pages_by_pool(costs.tables, length, 1, 4)
    fit = min(pool / need for pool, need in zip(size.pools, needs, strict=True))
    each = sum(need * unit for need, unit in zip(needs, costs.page_bytes, strict=True))
    assert min(fit, size.entries or fit) * (each + costs.entry_bytes) > 0.45 * budget


def test_a_context_that_was_asked_for_comes_before_the_number_of_requests():
    usual, promised = (sized(HYBRID, 600_000, promised=flag) for flag in (False, True))
    assert usual.context < promised.context == 4096
    assert usual.entries > promised.entries >= 2
    assert promised.bytes <= 600_000
    too_long = sized(HYBRID, 600_000, promised=True, context=9000, longest=9000)
    assert too_long.context == (600_000 - 3 * 50_000 - 400) // 100


def test_a_small_cache_holds_a_whole_window_before_it_serves_long_contexts():
    assert sized(TWO_SHAPES, 140_000).context > 300


def test_memory_that_one_pool_cannot_use_goes_to_another():
    size = sized(HYBRID, 10**6, slots=2)
    assert (size.entries, size.pools) == (6, ((10**6 - 7 * 50_000) // 400 - 1,))


@pytest.mark.parametrize("tokens", [40, 100, 1000])
def test_a_size_in_tokens_holds_a_context_at_least_that_long(tokens):
    assert sized(HYBRID, 10**7, tokens=tokens).context == tokens
    size = sized(TWO_SHAPES, 10**7, tokens=tokens)
    assert size.context >= tokens
    assert TWO_SHAPES.tokens_in(size.pools) == pytest.approx(tokens, abs=4)
