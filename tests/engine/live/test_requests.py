"""What an update, a pause or a sleep does to requests, and to memory."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import jax
import pytest

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    fill_cache_with_nan,
    greedy,
    random_prompts,
    wait_until,
)
from tests.engine.live.conftest import arrays_of
from tests.reference import check_entry
from tokenloom.engine import LLM, AsyncLLM, GenerationError
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.messages import AbortRequests, Pause, Resume, UpdateWeights
from tokenloom.engine.runner import weight_updates
from tokenloom.sampling import InvalidRequestError

PROMPTS = random_prompts(0, [5, 7, 4, 6, 9])  # one more than there are slots
TOKENS = 30


@contextmanager
def interrupted(llm, message, prompts=PROMPTS, params=None, steps=6):
    """Has `message` reach the engine after so many steps. Yields its answer, and the results."""
    client, core, answers, sent = llm._client, llm._client.core, [], threading.Event()
    step = core.step

    def counting(deliver):
        step(deliver)
        if stepping.call_count == steps:
            answers.append(client.call(message))
            opening = isinstance(message, UpdateWeights)  # a second message says that it is open
            wait_until(lambda: client._inbox.qsize() > opening or answers[0].done())
            sent.set()

    with patch.object(core, "step", side_effect=counting) as stepping, ThreadPoolExecutor() as pool:
        results = pool.submit(llm.generate, prompts, params or greedy(TOKENS))
        assert sent.wait(60)
        yield answers[0], results


def count_old_tokens(result, old, new):
    """Checks that its tokens are the old weights' up to some point, and then the new ones'."""
    prompt, (choice,) = result.prompt_token_ids, result.choices
    before, after = (x.logprobs(prompt + choice.token_ids)[len(prompt) - 1 :] for x in (old, new))
    made_by_old = [
        abs(e.logprob - row[e.token_id]) < 1e-3
        for e, row in zip(choice.logprobs, before, strict=False)
    ]
    count = [*made_by_old, False].index(False)
    for entry, row in zip(choice.logprobs, [*before[:count], *after[count:]], strict=False):
        check_entry(entry, row)
    return count


def test_wait_finishes_earlier_requests_and_holds_back_later_ones(live, new, byte_reference):
    with interrupted(live, UpdateWeights(arrays_of(new), "wait", "new")) as (answer, results):
        (later,) = live.generate(PROMPTS[:1], greedy())
    assert answer.result() == later.weight_version == "new"
    new.check_greedy(later)
    for result in results.result():
        byte_reference.check_greedy(result)
        assert (result.weight_version, len(result.choices[0].token_ids)) == ("old", TOKENS)


def test_abort_returns_the_tokens_so_far(live, new, byte_reference):
    with interrupted(live, UpdateWeights(arrays_of(new), "abort")) as (answer, results):
        answer.result()
    choices = [result.choices[0] for result in results.result()]
    assert [len(choice.token_ids) for choice in choices] == [6, 6, 6, 6, 0]
    assert {(each.finish_reason, each.weight_version) for each in choices} == {("abort", "old")}
    byte_reference.check_greedy(results.result()[0])
    assert_nothing_is_held(live)


def test_keep_recomputes_under_the_new_weights(live, new, byte_reference):
    with interrupted(live, UpdateWeights(arrays_of(new), "keep", 7)) as (_, results):
        counts = [count_old_tokens(each, byte_reference, new) for each in results.result()]
    assert counts == [6, 6, 6, 6, 0]
    for result in results.result():
        assert (result.weight_version, len(result.choices[0].token_ids)) == (7, TOKENS)
    assert_nothing_is_held(live)


@pytest.mark.parametrize("mode", ["keep", "abort"])
def test_a_prompt_is_never_half_scored(mode, live, new):
    prompts, params = random_prompts(1, [100]), greedy(0, prompt_logprobs=1)
    with interrupted(live, UpdateWeights(arrays_of(new), mode), prompts, params, 2) as (_, results):
        (result,) = results.result()
    if mode == "abort":
        assert result.prompt_logprobs is None
        return
    for entry, row in zip(result.prompt_logprobs[1:], new.logprobs(prompts[0])[:-1], strict=True):
        check_entry(entry, row)


def test_kept_requests_wait_through_an_update_and_a_sleep(live, new, byte_reference):
    with interrupted(live, Pause("keep")) as (answer, results):
        answer.result()
        live.sleep(2)
        live.update_weights(arrays_of(new))
        live.wake_up()
        fill_cache_with_nan(live)
        first = min(live._client._ledger._entries)
        assert live._client.call(AbortRequests([first, -1])).result() == 1
        assert (live._client.stats().running, results.done()) == (0, False)
        live._client.call(Resume())
    aborted, *others = results.result()
    assert (aborted.choices[0].finish_reason, aborted.weight_version) == ("abort", "old")
    assert [count_old_tokens(each, byte_reference, new) for each in others] == [6, 6, 6, 0]


def test_an_update_that_is_cancelled_while_it_waits_changes_nothing(live, new, byte_reference):
    message = UpdateWeights(arrays_of(new))
    with interrupted(live, message, params=greedy(400)) as (answer, _):
        assert answer.cancel()
        live._client.call(AbortRequests())
    byte_reference.check_greedy(*live.generate(PROMPTS[:1], greedy()))


@contextmanager
def slow_to_open(llm, source):
    """An update opens `source` when the block ends, whatever it was asked for."""
    updater, released = llm._client._updater, threading.Event()
    opening = updater.open
    with patch.object(updater, "open", lambda _: released.wait(60) and opening(source)):
        try:
            yield
        finally:
            released.set()


@pytest.mark.parametrize("mode", ["wait", "abort"])
def test_a_request_that_follows_an_update_gets_its_weights(mode, live, new, new_model):
    with ThreadPoolExecutor() as pool, slow_to_open(live, str(new_model)):
        answer = live._client.call(UpdateWeights(new_model, mode))
        results = pool.submit(live.generate, PROMPTS[:1], greedy())
        wait_until(lambda: live._client.core.held_back)
    new.check_greedy(*results.result())
    assert results.result()[0].weight_version == answer.result()


def test_a_download_holds_back_no_request_and_no_operation(live, new, new_model, byte_reference):
    with slow_to_open(live, str(new_model)):
        answer = live._client.call(UpdateWeights("some/model"))
        live.reset_prefix_cache()
        byte_reference.check_greedy(*live.generate(PROMPTS[:1], greedy()))
        assert not answer.done()
    answer.result()
    new.check_greedy(*live.generate(PROMPTS[:1], greedy()))


def test_an_update_that_fails_midway_leaves_it_refusing_work_until_a_whole_one(live, new):
    def failing(read, arch, group, mesh):
        if group.layer == 1:
            raise OSError("the disk went away")
        return read_group(read, arch, group, mesh)

    read_group, message = weight_updates.read_group, UpdateWeights(arrays_of(new), "keep")
    with (
        patch.object(weight_updates, "read_group", failing),
        interrupted(live, message) as (answer, results),
        pytest.raises(GenerationError, match=r"failed midway.*the disk went away"),
    ):
        answer.result()
    choices = [result.choices[0] for result in results.result()]
    assert [len(choice.token_ids) for choice in choices] == [6, 6, 6, 6, 0]
    assert all("failed midway" in choice.error for choice in choices)
    live.wake_up()
    with pytest.raises(GenerationError, match="failed midway"):
        live.generate("a")
    live.update_weights(arrays_of(new))
    new.check_greedy(*live.generate(PROMPTS[:1], greedy()))


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_memory_back_and_waking_compiles_nothing(
    level, live, byte_model, byte_reference
):
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    layout, prompts = live._engine.layout, random_prompts(2, [30])
    live.generate(prompts, greedy())
    awake, compiled = held(), compilation_count()
    for _ in range(2):
        live.sleep(level)
    weights = layout.shapes.bytes_per_device * (level == 2)
    assert awake - held() >= layout.cache_bytes_per_device + weights
    assert live.is_sleeping
    with pytest.raises(GenerationError, match="asleep"):
        live.generate("a")
    for _ in range(2):
        live.wake_up()
    if level == 2:
        with pytest.raises(GenerationError, match="update them"):
            live.generate("a")
        live.update_weights(byte_model)
    (result,) = live.generate(prompts, greedy())
    byte_reference.check_greedy(result)
    assert (result.cached_tokens, compilation_count()) == (0, compiled)
    with pytest.raises(InvalidRequestError, match="level"):
        live.sleep(3)


def test_waking_may_be_tried_again_after_memory_ran_out(live, byte_reference):
    live.sleep()
    executor = live._client.core.runner.executor
    with (
        patch.object(executor, "_zeros", side_effect=MemoryError),
        pytest.raises(GenerationError, match="cannot be allocated"),
    ):
        live.wake_up()
    assert live.is_sleeping
    live.wake_up()
    byte_reference.check_greedy(*live.generate(PROMPTS[:1], greedy()))


def test_the_prefix_cache_can_be_reset(live):
    prompts = random_prompts(3, [30])
    assert [live.generate(prompts, greedy(1))[0].cached_tokens for _ in range(2)] == [0, 28]
    live.reset_prefix_cache()
    assert [live.generate(prompts, greedy(1))[0].cached_tokens for _ in range(2)] == [0, 28]


def test_closing_fails_an_operation_that_waits(byte_model, new, one_bucket):
    with (
        LLM(byte_model, **SMALL) as llm,
        interrupted(llm, UpdateWeights(arrays_of(new)), params=greedy(400)) as (answer, _),
    ):
        llm.close()
    with pytest.raises(GenerationError, match="closed"):
        answer.result()
    with pytest.raises(GenerationError, match="closed"):
        llm.sleep()


def test_closing_frees_the_devices_without_a_garbage_collection(byte_model, one_bucket):
    gc.collect()
    gc.disable()
    try:
        before = jax.live_arrays()
        with LLM(byte_model, **SMALL) as llm:
            llm.generate(PROMPTS[:1], greedy())
            cache_bytes = llm._engine.layout.cache_bytes_per_device
        left = sum(x.nbytes for x in jax.live_arrays()) - sum(x.nbytes for x in before)
    finally:
        gc.enable()
    assert left < cache_bytes / 10


def test_a_stream_shows_which_weights_made_each_token(byte_model, new, one_bucket):
    async def versions():
        async with AsyncLLM(byte_model, **SMALL) as llm:
            stream = llm.stream(PROMPTS[0], greedy(500))
            found = [(await anext(stream)).weight_version]
            await llm.update_weights(arrays_of(new), mode="keep")
            return found + [delta.weight_version async for delta in stream]

    found = asyncio.run(versions())
    assert (found[0], found[-1], len(found)) == (0, 1, 500)
    assert found == sorted(found)
