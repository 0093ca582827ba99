"""A request's tokens depend on nothing but the request."""

import dataclasses
from pathlib import Path

import pytest

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    each_path,
    fill_cache_with_nan,
    greedy,
    random_prompts,
    tokens_of,
)
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.sampling import SamplingParams

OPTIONS = [
    {},
    {"temperature": 0},
    {"top_p": 0.8, "temperature": 1.4},
    {"top_k": 200, "min_p": 0.01},
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -1},
    {
        "allowed_token_ids": range(66, 72),
        "bad_words": ["ab", "cde", "ff"],
        "frequency_penalty": 0.2,
    },
    {"logit_bias": {0: 6, 40: -100}, "min_tokens": 30, "ignore_eos": False},
    {"top_logprobs": 20, "logprobs_mode": "processed_logprobs", "prompt_logprobs": 1},
]
SEEDED = [
    SamplingParams(**{"seed": seed, "max_tokens": 45, "ignore_eos": True} | options)
    for seed, options in enumerate(OPTIONS)
]
PROMPTS = random_prompts(10, [9, 40, 17, 33, 21, 5, 12, 38])


@pytest.fixture(scope="module")
def alone(llm):
    results = [llm.generate([p], [params])[0] for p, params in zip(PROMPTS, SEEDED, strict=True)]
    assert not any(result.cached_tokens for result in results)
    return tokens_of(results)


def test_in_a_mixed_batch_on_a_warm_prefix_cache(llm, alone):
    strangers = random_prompts(11, [50, 2, 30, 7])
    results = llm.generate(strangers + PROMPTS, [SamplingParams(max_tokens=30)] * 4 + SEEDED)[4:]
    assert tokens_of(results) == alone
    assert [result.cached_tokens for result in results] == [8, 36, 16, 32, 20, 4, 8, 0]


def test_after_preemption(cramped_llm, alone):
    stats = cramped_llm._client.stats
    for shift in range(0, len(PROMPTS), 2):  # so that each takes a turn at being the youngest
        before = stats().preemptions
        prompts, params, expected = (x[shift:] + x[:shift] for x in (PROMPTS, SEEDED, alone))
        assert tokens_of(cramped_llm.generate(prompts, params)) == expected
        assert stats().preemptions > before
    assert_nothing_is_held(cramped_llm)


def test_choices_differ_and_the_first_is_that_of_a_lone_request(llm, cramped_llm, alone):
    params = dataclasses.replace(SEEDED[0], n=6)
    choices = tokens_of(llm.generate(PROMPTS[:1], params))
    assert choices[0] == alone[0]
    assert len(set(map(tuple, choices))) == 6
    assert tokens_of(cramped_llm.generate(PROMPTS[:1], params)) == choices


@each_path
def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release(backend, one_bucket):
    """The expected tokens were drawn by commit 9bffc72, and must never be drawn again."""
    params = [
        SamplingParams(**options, max_tokens=12, ignore_eos=True)
        for options in (
            {"seed": 0},
            {"seed": 1, "temperature": 0.7, "top_k": 40, "min_p": 0.02},
            {"seed": -7, "temperature": 1.4, "top_p": 0.9},
            {"seed": 2**62, "top_k": 150, "top_p": 0.8}
            | {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        )
    ]
    model = Path(__file__).parent / "checkpoints/format-1"
    with LLM(model, **SMALL, attention_backend=backend) as llm:
        assert tokens_of(llm.generate([[5, 6, 7]] * 4, params)) == [
            [258, 110, 28, 164, 164, 260, 265, 130, 325, 155, 124, 107],
            [55, 335, 294, 90, 211, 272, 169, 90, 222, 28, 40, 342],
            [9, 278, 126, 351, 317, 182, 234, 112, 90, 130, 327, 142],
            [242, 331, 123, 253, 214, 231, 154, 90, 299, 343, 60, 110],
        ]


def test_unseeded_requests_differ(llm):
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    assert len({tuple(tokens_of(llm.generate(PROMPTS[:1], params))[0]) for _ in range(4)}) == 4


def test_an_earlier_reply_is_reused_as_a_prefix(llm, byte_reference):
    (first,) = llm.generate(random_prompts(12, [20]), greedy(21))
    (second,) = llm.generate([first.prompt_token_ids + tokens_of([first])[0] + [9, 9]], greedy())
    assert second.cached_tokens == 40
    byte_reference.check_greedy(second)


def test_nan_in_unused_pages_and_an_odd_budget_change_and_compile_nothing(byte_model, alone):
    with LLM(byte_model, **SMALL | {"max_num_batched_tokens": 19, "max_num_seqs": 3}) as llm:
        fill_cache_with_nan(llm)
        compiled = compilation_count()
        assert tokens_of(llm.generate(PROMPTS, SEEDED)) == alone
        for length in range(1, 42):
            llm.generate(random_prompts(length, [length] * (1 + length % 4)), SEEDED[length % 8])
        assert compilation_count() == compiled > 0
