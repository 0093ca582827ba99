import jax
import numpy as np
import pytest
import torch

from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts
from tests.reference import Reference
from tokenloom.engine import LLM, blueprint
from tokenloom.engine.models.int8 import quantise_rows, quantise_tokens
from tokenloom.engine.models.layers import Numerics


def with_rounded_weights(model):
    """Transformers' model, with each matrix rounded to 8 bits by output channel."""
    reference = Reference(model)
    for name, weight in reference.model.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            step = weight.abs().amax(dim=-1, keepdim=True) / 127
            weight.data = torch.round(weight / step) * step
    return reference


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_accelerators_forms_are_exact_for_the_rounded_weights(
    platform, family_model, monkeypatch, one_bucket
):
    """Only weights are rounded there. A TPU's experts go through `ragged_dot`."""
    monkeypatch.setattr(
        blueprint, "Numerics", lambda dtype, _, int8: Numerics(dtype, platform, int8)
    )
    model = family_model("qwen3_moe")
    with LLM(model, **SMALL, quantization="int8", attention_backend="xla") as llm:
        for result in llm.generate(random_prompts(0, [1, 40]), greedy()):
            with_rounded_weights(model).check_greedy(result)


def test_weights_stay_int8_and_logprobs_stay_close(family_model, one_bucket):
    model = family_model("qwen2")
    with LLM(model, **SMALL, quantization="int8") as llm:
        (result,) = llm.generate(random_prompts(0, [100]), greedy(0, prompt_logprobs=0))
        executor = llm._engine.loop.stepper.runner.executor
        held = jax.tree.leaves([executor._weights, executor._end_weights])
    assert {leaf.dtype.name for leaf in held if leaf.ndim > 1} == {"int8"}
    rows = Reference(model).logprobs(result.prompt_token_ids)
    errors = [
        e.logprob - r[e.token_id] for e, r in zip(result.prompt_logprobs[1:], rows, strict=False)
    ]
    assert 1e-4 < np.abs(errors).mean() < 0.1


def test_a_row_that_is_not_finite_stays_so():
    rows = np.float32([[1, np.nan], [np.inf, 1], [0, 0], [-254, 100]])
    steps, scales = quantise_rows(rows)
    restored = np.asarray(steps) * np.asarray(scales)[:, None]
    np.testing.assert_array_equal(restored, [[np.nan] * 2, [np.nan] * 2, [0, 0], [-254, 100]])
    steps, offsets, scales = quantise_tokens(rows)
    np.testing.assert_allclose((steps + offsets) * scales, restored, atol=0.7)
