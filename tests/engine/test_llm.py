"""The Python API: its results, its stops and its refusals."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    greedy,
    random_prompts,
    tokens_of,
    wait_until,
)
from tokenloom.engine import LLM, AsyncLLM, GenerationError
from tokenloom.sampling import InvalidRequestError, SamplingParams

PROMPT = "the quick brown fox"


def only_choice(llm, params, prompt=PROMPT):
    ((choice,),) = (result.choices for result in llm.generate([prompt], params))
    return choice


def test_none_means_the_defaults_and_runs_to_an_end(cramped_llm):
    results = cramped_llm.generate([PROMPT] * 3, [None, greedy(2), None])
    for result in results[::2]:
        (choice,) = result.choices
        full = len(result.prompt_token_ids) + len(choice.token_ids) == 128
        assert (choice.finish_reason == "stop" and choice.token_ids[-1] == 0) or full
        assert choice.logprobs is None
    assert len(results[1].choices[0].token_ids) == 2
    assert cramped_llm.generate([]) == []


def test_top_logprobs_zero_differs_from_unset(llm):
    assert only_choice(llm, greedy(top_logprobs=None)).logprobs is None
    entries = only_choice(llm, greedy(top_logprobs=0)).logprobs
    assert [(entry.logprob < 0, entry.top) for entry in entries] == [(True, {})] * 12


@pytest.mark.parametrize("end", [2, 3, 4])  # of the tokenizer, config.json, generation_config.json
def test_end_tokens_come_from_every_source(piece_llm, end):
    def run(**options):
        choice = only_choice(
            piece_llm, SamplingParams(logit_bias={end: 100}, max_tokens=5, **options)
        )
        return choice.token_ids.count(end), len(choice.token_ids), choice.finish_reason

    assert run() == (1, 1, "stop")
    assert run(min_tokens=3) == (1, 4, "stop")
    assert run(ignore_eos=True) == (5, 5, "length")


def test_ids_past_the_tokenizer_are_never_drawn(piece_llm, piece_reference):
    params = SamplingParams(temperature=100, max_tokens=300, ignore_eos=True)
    assert max(only_choice(piece_llm, params).token_ids) < len(piece_reference.tokenizer)


def test_text_is_what_the_tokenizer_decodes(piece_llm, piece_reference):
    tokenizer = piece_reference.tokenizer
    words = [1, *range(261, len(tokenizer))]
    for skip in True, False:
        params = SamplingParams(
            allowed_token_ids=words,
            logit_bias={1: 3},
            max_tokens=60,
            seed=0,
            skip_special_tokens=skip,
        )
        (result,) = piece_llm.generate([PROMPT], params)
        prompt, (choice,) = result.prompt_token_ids, result.choices
        assert prompt == tokenizer.encode(PROMPT)
        assert 1 in choice.token_ids
        before, after = (
            tokenizer.decode(ids, skip_special_tokens=skip)
            for ids in (prompt, prompt + choice.token_ids)
        )
        assert before + choice.text == after


def test_a_stop_string_may_name_a_hidden_token(llm):
    choice = only_choice(llm, greedy(logit_bias={1: 100}, stop="<|note|>"))
    assert (choice.text, choice.token_ids, choice.stop_reason) == ("", [1], "<|note|>")


def test_stop_strings_and_ids(llm):
    def run(**options):
        letters = {"allowed_token_ids": range(66, 92), "seed": 0, "max_tokens": 20}
        return only_choice(llm, SamplingParams(**letters | options))

    whole = run()
    stop = whole.text[8:11]
    assert (len(whole.text), whole.text.index(stop)) == (20, 8)
    cut = run(stop=["never", stop])
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (whole.text[:8], "stop", stop)
    assert cut.token_ids == whole.token_ids[:11]
    assert run(stop=stop, include_stop_str_in_output=True).text == whole.text[:11]
    assert run(stop=stop, max_tokens=10).text == whole.text[:10]
    assert run(stop=stop, max_tokens=11).finish_reason == "stop"
    assert run(stop=stop, min_tokens=11).text == whole.text

    token = whole.token_ids[5]
    cut = run(stop_token_ids=[token])
    assert (cut.text, cut.stop_reason) == (whole.text[: whole.token_ids.index(token)], token)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([352], {}, "prompt"),
        ([2**40], {}, "prompt"),
        (None, {}, "prompt"),
        ("half \ud83d", {}, "prompt"),
        ([5] * 512, {}, "prompt"),
        ([5] * 500, {"max_tokens": 13}, "max_tokens"),
        ([5] * 500, {"min_tokens": 13}, "min_tokens"),
        (PROMPT, {"stop_token_ids": [352]}, "stop_token_ids"),
        (PROMPT, {"allowed_token_ids": [2**40]}, "allowed_token_ids"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(llm, prompt, options, field):
    before = llm._client.stats().prompt_tokens
    with pytest.raises(InvalidRequestError, match=rf"prompts\[1\].*{field}") as refusal:
        llm.generate([PROMPT, prompt], [None, SamplingParams(**options)])
    assert refusal.value.field == field
    assert llm._client.stats().prompt_tokens == before


def test_a_prompt_larger_than_the_pool_is_refused_and_one_that_fills_it_runs(cramped_llm):
    with pytest.raises(InvalidRequestError, match="context of 128"):
        cramped_llm.generate([[5] * 129])
    assert len(only_choice(cramped_llm, greedy(1), [5] * 127).token_ids) == 1


def test_a_bias_outside_the_vocabulary_is_ignored_with_a_warning(llm, caplog):
    biased = only_choice(llm, greedy(logit_bias={352: 100, -1: 100}))
    assert biased.token_ids == only_choice(llm, greedy()).token_ids
    assert "logit_bias" in caplog.text


def test_a_request_with_no_token_left_fails_alone(llm):
    stuck = greedy(allowed_token_ids=[66], bad_words=["aaa"])
    failed, healthy = (r.choices[0] for r in llm.generate([PROMPT] * 2, [stuck, greedy()]))
    assert (failed.text, failed.finish_reason) == ("aa", "error")
    assert "allowed_token_ids, bad_words" in failed.error
    assert healthy.token_ids == only_choice(llm, greedy()).token_ids
    assert_nothing_is_held(llm)


def test_non_finite_logits_fail_one_request_and_spare_its_prefix(
    piece_model, piece_reference, tmp_path
):
    folder = shutil.copytree(piece_model, tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(file)):
            tensors["model.embed_tokens.weight"][350] = np.nan
            save_file(tensors, file)
    (shared,) = random_prompts(0, [20])
    with LLM(folder, **SMALL) as llm:
        failed, healthy = llm.generate([[*shared, 350, 7], [*shared, 8]], greedy())
    assert failed.choices[0].token_ids == []
    assert "non-finite" in failed.choices[0].error
    assert healthy.cached_tokens == 20
    piece_reference.check_greedy(healthy)


def test_the_text_arrives_when_logprobs_fail(llm, monkeypatch, caplog):
    expected, failures = only_choice(llm, greedy()), llm._client.stats().logprob_failures
    monkeypatch.setattr("tokenloom.engine.core.output_processor.pack_logprobs", lambda *_: 1 / 0)
    (result,) = llm.generate([PROMPT], greedy(prompt_logprobs=1))
    (choice,) = result.choices
    assert (choice.text, choice.logprobs, result.prompt_logprobs) == (expected.text, None, None)
    assert llm._client.stats().logprob_failures == failures + 2
    assert "Logprobs failed" in caplog.text


def test_threads_share_the_engine(llm):
    prompts = random_prompts(20, range(3, 40, 4))
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(lambda prompt: llm.generate([prompt], greedy())[0], prompts))
    assert tokens_of(results) == tokens_of(llm.generate(prompts, greedy()))


@pytest.mark.parametrize("cause", ["closed", "step failed"])
def test_no_caller_hangs_when_the_engine_stops(byte_model, cause):
    with LLM(byte_model, **SMALL) as llm, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, [PROMPT] * 200, greedy(400))
        wait_until(lambda: llm._client.stats().generation_tokens)
        if cause == "closed":
            llm.close()
        else:
            llm._client.core.runner.forward = lambda _: 1 / 0
        with pytest.raises(GenerationError, match=cause):
            waiting.result(timeout=60)
        with pytest.raises(GenerationError, match=cause):
            llm.generate([PROMPT])


def test_async_streams_equal_whole_results_and_cancelling_frees_everything(byte_model):
    params = SamplingParams(n=2, seed=1, max_tokens=30, top_logprobs=1, stop="e ")

    async def hang_up(llm, prompt, delay):
        async def read():
            async with aclosing(llm.stream(prompt, greedy(350, n=2))) as deltas:
                async for _ in deltas:
                    pass

        task = asyncio.create_task(read())
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def main():
        async with AsyncLLM(byte_model, kv_cache_tokens=512, **SMALL) as llm:
            (cold,) = await llm.generate([PROMPT], params)
            prompts = random_prompts(21, [150, 3, 60] * 40)
            await asyncio.gather(*(hang_up(llm, p, i * 0.002) for i, p in enumerate(prompts)))
            assert_nothing_is_held(llm)
            assert llm._client.stats().finished["abort"] > 100

            deltas = [delta async for delta in llm.stream(PROMPT, params)]
            for choice in cold.choices:
                own = [delta for delta in deltas if delta.index == choice.index]
                assert "".join(delta.text for delta in own) == choice.text
                assert [token for delta in own for token in delta.token_ids] == choice.token_ids
                assert [d.finish_reason for d in own if d.finish_reason] == [choice.finish_reason]

    threads = threading.active_count()
    asyncio.run(main())
    assert threading.active_count() <= threads


def test_a_seed_repeats_unseeded_requests_and_leaves_seeded_ones(byte_model, one_bucket):
    def replies(**settings):
        unseeded = SamplingParams(max_tokens=8, ignore_eos=True, temperature=2)
        with LLM(byte_model, **SMALL, **settings) as llm:
            results = llm.generate(["a", "a"], unseeded) + llm.generate("a", unseeded)
            results += llm.generate("a", SamplingParams(max_tokens=8, seed=5))
        return [tuple(result.choices[0].token_ids) for result in results]

    first, again, other = replies(seed=0), replies(seed=0), replies(seed=1)
    assert first == again
    assert len({*first[:3], *other[:3]}) == 6
    assert first[3] == other[3]
