"""Each family against transformers, through all that the scheduler can do to its state."""

import time
from unittest.mock import patch

import jax
import pytest

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    fill_cache_with_nan,
    greedy,
    random_prompts,
    running_out_of_pages,
    slow,
)
from tests.engine.models.test_families import check_against_transformers
from tests.reference import Reference, check_entry
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.models.registry import FAMILIES
from tokenloom.sampling.grammar.matcher import GrammarMatcher

QUICK = "llama", "gpt2", "mixtral", "gemma3", "qwen3_5_moe", "gemma4_text", "gpt_oss", "deepseek_v3"
# These run on one device only. Each has the kinds of layer of a config that runs on four, under
# other names or with other options.
VARIANTS = (
    *("gemma3", "gemma4_unified", "gemma4_unified_text", "glm", "glm4v", "glm4v_moe", "kimi_k25"),
    *("ministral3", "qwen3_5", "qwen3_5_moe_text"),
)
# This one has attention, recurrent state and experts, so XLA compiles it as it would for users.
OPTIMISED = {"qwen3_5_moe": [pytest.mark.optimised]}


def test_every_family_has_a_checkpoint():
    tested = {config["model_type"] for config in families.CONFIGS.values()}
    assert {family.model_type for family in FAMILIES.values()} == tested


def check_logprobs(reference, result):
    for choice in result.choices:
        assert choice.token_ids, choice.error
        rows = reference.logprobs(result.prompt_token_ids + choice.token_ids)
        for entry, row in zip(choice.logprobs, rows[-len(choice.token_ids) - 1 : -1], strict=True):
            check_entry(entry, row)


def check_preemption_and_reused_slots(llm, reference):
    with running_out_of_pages(llm):
        results = llm.generate(random_prompts(1, [3, 40, 17, 26, 9, 33]), greedy(14))
    for result in results:
        reference.check_greedy(result)


def check_choices_and_a_next_turn(llm, reference):
    (result,) = llm.generate(random_prompts(2, [27]), greedy(11, n=3, temperature=1, seed=0))
    assert len({tuple(choice.token_ids) for choice in result.choices}) > 1
    check_logprobs(reference, result)
    (turn,) = llm.generate([result.prompt_token_ids + result.choices[2].token_ids], greedy(3))
    assert turn.cached_tokens == 36
    reference.check_greedy(turn)


def check_late_masks(llm, reference):
    runner, fill = llm._client.core.runner, GrammarMatcher.fill

    def fill_once_held(matcher):
        calls, deadline = hold.call_count, time.monotonic() + 0.5
        while hold.call_count == calls and time.monotonic() < deadline:
            time.sleep(0.001)
        fill(matcher)

    guided = greedy(6, structured_outputs={"regex": "[a-z]{40}"})
    with (
        patch.object(runner, "hold", wraps=runner.hold) as hold,
        patch.object(GrammarMatcher, "fill", fill_once_held),
    ):
        results = llm.generate(random_prompts(3, [11, 5]), [guided, greedy(20)])
    assert hold.call_count > 1
    for result in results:
        check_logprobs(reference, result)


@pytest.mark.usefixtures("shared_sandbox")
@pytest.mark.parametrize(
    ("family", "backend", "devices"),
    [
        *((pytest.param if name in QUICK else slow)(name, "auto", 1) for name in families.CONFIGS),
        # The CPU kernels give four devices the bits of one, as test_same_bits.py shows.
        *(
            pytest.param(name, "xla", 4, marks=[pytest.mark.slow, *OPTIMISED.get(name, ())])
            for name in families.CONFIGS
            if name not in VARIANTS
        ),
    ],
)
def test_a_family_matches_transformers(family, backend, devices, family_model, one_bucket, caplog):
    model, devices = family_model(family), min(devices, jax.device_count())
    reference = Reference(model)
    settings = SMALL | {"attention_backend": backend, "tensor_parallel_size": devices}
    with LLM(model, **settings) as llm:
        fill_cache_with_nan(llm)
        compiled = compilation_count()
        check_against_transformers(llm, reference, random_prompts(0, [1, 8, 30, 200]))
        check_preemption_and_reused_slots(llm, reference)
        check_choices_and_a_next_turn(llm, reference)
        # This waits for each mask, and lateness differs by family only with recurrent state.
        if llm._engine.layout.limits.state_entries or family in QUICK:
            check_late_masks(llm, reference)
        assert compilation_count() == compiled
        assert_nothing_is_held(llm)
    assert "no use for" not in caplog.text
    assert "FAILED" not in caplog.text
