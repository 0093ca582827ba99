"""With any options, grammars and drafts, replies equal those with no speculation, bit for bit."""

import random
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    fill_cache_with_nan,
    needs_cpu_kernels,
    running_out_of_pages,
    slow,
)
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.runner.input_batch import StoppingRule
from tokenloom.engine.speculation.draft_model import ModelDrafter
from tokenloom.engine.speculation.guesser import Guess, Guesser
from tokenloom.engine.speculation.step_times import StepTimes
from tokenloom.sampling import SamplingParams

pytestmark = needs_cpu_kernels

FEW_IDS = range(66, 72)  # "a" to "f", among which penalties, bad words and stops all come to bite
SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"enum": ["ada", "the quick brown fox"]},
        "tags": {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
    },
    "required": ["the name", "tags"],
    "additionalProperties": False,
}
OPTIONS = [
    [{"temperature": 0}, {"temperature": 0.5}, {"temperature": 1.4}],
    [{"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.2}],
    [{"repetition_penalty": 1.6}, {"frequency_penalty": 0.7}, {"presence_penalty": -1}],
    [{"logit_bias": {0: 4, 67: -100}}, {"logit_bias": {68: 3}}],
    [{"bad_words": ["ab", "cde", "ff", "dd"]}],
    [{"min_tokens": 9}],
    [{"stop": ["ca", "fe"]}, {"stop_token_ids": [70]}, {"ignore_eos": True}],
    [{"repetition_detection": {"max_pattern_size": 3, "min_count": 3}}],
    [{"logprobs_mode": "processed_logprobs"}, {"prompt_logprobs": 1}],
    [{"n": 2}],
]
CONSTRAINTS = [
    {},
    {"allowed_token_ids": [0, *FEW_IDS]},
    {"allowed_token_ids": FEW_IDS},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "([a-f]{2,6} the lazy dog ){1,3}[a-f]*"}},
]


def random_requests(seed, count, constraints=CONSTRAINTS):
    rng, shared = random.Random(seed), list(range(100, 118))
    prompts, params = [], []
    for index in range(count):
        options = {"seed": index, "max_tokens": rng.randint(9, 60), "top_logprobs": 3}
        for choices in OPTIONS:
            options |= rng.choice(choices) if rng.random() < 0.4 else {}
        prompts.append(
            shared[: rng.choice([0, 18])] + rng.choices(range(5, 340), k=rng.randint(1, 30))
        )
        params.append(SamplingParams(**options, **constraints[index % len(constraints)]))
    return prompts, params


def replies(llm, prompts, params):
    return [(each.prompt_logprobs, each.choices) for each in llm.generate(prompts, params)]


def with_next_turns(llm, requests):
    """Adds prompts that go on from replies, and so read the pages and states that drafts wrote."""
    first = replies(llm, *requests)
    prompts, params = requests
    turns = [prompts[i] + first[i][1][0].token_ids + [7] for i in range(0, len(prompts), 3)]
    options = [SamplingParams(seed=-1 - i, max_tokens=4, top_logprobs=1) for i in range(len(turns))]
    return (prompts + turns, params + options), first + replies(llm, turns, options)


def guessing_from(expected, params):
    """Guesses the true reply with slips: other tokens, the end token, and the last one again."""
    rng, by_seed = random.Random(0), {each.seed: index for index, each in enumerate(params)}

    def guess(_, sequence, count):
        _, choices = expected[by_seed[sequence.request.params.seed]]
        tokens = [*choices[sequence.choice].token_ids, *[0] * count][sequence.output_length :][
            :count
        ]
        for place in range(count):
            if rng.random() < 0.15:
                tokens[place] = rng.choice([0, rng.choice(FEW_IDS), tokens[place - 1], 351])
        return Guess(tokens, [1.0] * count)

    return guess


@pytest.fixture
def start(one_bucket, shared_sandbox, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.grammar_masks.LOOKAHEAD_PATIENCE", 1)
    with ExitStack() as stack:

        def start(model, speculation=None, **settings):
            config = speculation and {"adaptive": False, "num_speculative_tokens": 4} | speculation
            llm = stack.enter_context(LLM(model, **SMALL | settings, speculative_config=config))
            fill_cache_with_nan(llm)
            return llm

        yield start


def check(llm, requests, expected, accepted_at_least):
    compiled, before = compilation_count(), llm._client.stats()
    assert replies(llm, *requests) == expected
    after = llm._client.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert accepted >= accepted_at_least * (after.generation_tokens - before.generation_tokens)
    assert after.draft_tokens - before.draft_tokens > accepted
    assert compilation_count() == compiled
    assert_nothing_is_held(llm)


def check_each_way(llm, requests, expected, accepted_at_least):
    """A CPU reads a step first while the host is guessing. An accelerator never does."""
    for reads_first in True, False:
        llm._client.core.speculator._shares_cores = reads_first
        check(llm, requests, expected, accepted_at_least)
    with running_out_of_pages(llm, every=3):
        check(llm, requests, expected, 0)


@pytest.fixture(scope="module")
def plain(llm):
    requests, expected = with_next_turns(llm, random_requests(0, 45))
    reasons = {choice.finish_reason for _, choices in expected for choice in choices}
    assert reasons == {"stop", "length", "repetition"}
    return requests, expected


@pytest.mark.optimised
def test_right_wrong_and_adversarial_drafts(plain, byte_model, start, monkeypatch):
    requests, expected = plain
    llm = start(byte_model, {"method": "ngram"})
    check(llm, requests, expected, 0.03)
    monkeypatch.setattr(Guesser, "guess", guessing_from(expected, requests[1]))
    check_each_way(llm, requests, expected, 0.3)


def test_a_model_that_drafts_for_itself_has_every_draft_accepted(plain, byte_model, start):
    """It draws with the request's own noise and options. Only a grammar is kept from it."""
    requests, expected = plain
    llm = start(byte_model, {"method": "draft_model", "model": str(byte_model)})
    free = [index for index, each in enumerate(requests[1]) if not each.structured_outputs]
    prompts, params, wanted = ([each[index] for index in free] for each in (*requests, expected))
    assert replies(llm, prompts, params) == wanted
    stats = llm._client.stats()
    assert stats.accepted_tokens == stats.draft_tokens > stats.generation_tokens / 2
    check_each_way(llm, requests, expected, 0.3)


@pytest.fixture
def cheap_drafts(monkeypatch):
    times = StepTimes(step=[0, *(1 + rows / 10 for rows in range(20))], draft=[0, *[0.3] * 4])
    monkeypatch.setattr("tokenloom.engine.speculation.speculator.measure_steps", lambda _: times)


@pytest.fixture
def adaptive(byte_model, start, cheap_drafts):
    return start(byte_model, {"method": "draft_model", "model": str(byte_model), "adaptive": True})


def test_drafts_that_a_grammar_refuses_are_soon_given_up(llm, adaptive):
    """The draft model does not see the grammar, and would go on paying for drafts as if right."""
    request = (
        [[5, 6]],
        SamplingParams(seed=0, max_tokens=200, structured_outputs={"regex": "[0-9]{200}"}),
    )
    assert replies(adaptive, *request) == replies(llm, *request)
    stats = adaptive._client.stats()
    assert stats.accepted_tokens < stats.draft_tokens / 3
    assert 0 < stats.draft_tokens < 60


def test_a_lone_requests_drafts_go_on_while_the_draft_model_is_sure(llm, adaptive):
    """The model drafts for itself, so every draft is right, however few it makes."""
    compiled, counts, rule = compilation_count(), [], StoppingRule(4, floor=0, enough=0)
    prompts, params = random_requests(2, 6, CONSTRAINTS[:2])
    for enough in 0, 0.01, 1:
        before = adaptive._client.stats()
        with patch.object(ModelDrafter, "_stopping_rule") as stop:
            stop.side_effect = lambda c, e=enough: rule._replace(most=c.size - 1, enough=e)
            for prompt, options in zip(prompts, params, strict=True):
                request = [prompt], replace(options, n=1)
                assert replies(adaptive, *request) == replies(llm, *request)
        after = adaptive._client.stats()
        counts.append((after.draft_tokens - before.draft_tokens) / (after.drafts - before.drafts))
    assert after.accepted_tokens == after.draft_tokens
    assert counts[0] > counts[1] > counts[2] == 1
    assert compilation_count() == compiled


@pytest.mark.slow
def test_drafts_that_stop_early_on_a_mesh_and_for_a_recurrent_model(
    family_model, byte_model, start, cheap_drafts, monkeypatch
):
    rng, model = random.Random(0), family_model("qwen3_5")
    monkeypatch.setattr(
        ModelDrafter, "_stopping_rule", lambda _, c: StoppingRule(rng.randint(1, c.size - 1), 0, 0)
    )
    drafter = {"method": "draft_model", "model": str(byte_model), "adaptive": True}
    llm = start(model, drafter, tensor_parallel_size=2)
    assert llm._client.core.runner.executor.layout.has_draft_loop
    options = {"temperature": 2, "allowed_token_ids": [66, 67], "top_logprobs": 2}
    for seed in range(4):
        request = [[5 + seed] * 9], SamplingParams(seed=seed, max_tokens=60, **options)
        with patch.object(llm._client.core.speculator, "_plan", return_value=[]):
            expected = replies(llm, request[0], replace(request[1], cache_salt="no drafts"))
        check(llm, request, expected, 0.1)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {}),
        slow("gemma3", {"tensor_parallel_size": 2}),
        slow("phi3", {}),
    ],
)
def test_each_kind_of_state(family, settings, family_model, start, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.scheduler.scheduler.SNAPSHOT_TOKENS", 16)
    model = family_model(family)
    requests, expected = with_next_turns(start(model), random_requests(1, 12, CONSTRAINTS[:3]))
    llm = start(
        model, {"method": "draft_model", "model": str(model), "quantization": "int8"}, **settings
    )
    check_each_way(llm, requests, expected, 0.3)
    monkeypatch.setattr(Guesser, "guess", guessing_from(expected, requests[1]))
    check_each_way(llm, requests, expected, 0.3)


@pytest.mark.slow
def test_the_xla_path_draws_the_same_tokens(plain, byte_model, start):
    """Its rounding depends on the batch, as an accelerator's does, so logprobs are only close."""
    requests, expected = plain
    drafter = {"method": "draft_model", "model": str(byte_model), "quantization": "int8"}
    llm = start(byte_model, drafter, attention_backend="xla")
    for (_, found), (_, wanted) in zip(replies(llm, *requests), expected, strict=True):
        for one, other in zip(found, wanted, strict=True):
            assert replace(one, logprobs=None) == replace(other, logprobs=None)
            logprobs = [entry.logprob for entry in other.logprobs]
            assert [entry.logprob for entry in one.logprobs] == pytest.approx(logprobs, abs=1e-3)
    assert 0 < llm._client.stats().accepted_tokens < llm._client.stats().draft_tokens
