import jax
import numpy as np
import pytest
import torch

from tests.conftest import SMALL
from tests.engine.helpers import each_path_xla_slow, greedy, random_prompts
from tests.reference import Reference
from tokenloom.engine import LLM
from tokenloom.engine.config import Numerics
from tokenloom.engine.kernels.vnni import unsigned_dot
from tokenloom.engine.layers.linear import int8 as linear
from tokenloom.engine.layers.quantization.int8 import quantize_activations, quantize_weights
from tokenloom.engine.runner import layout_planner


def with_rounded_weights(model):
    """Transformers' model, with each matrix rounded to 8 bits by output channel."""
    reference = Reference(model)
    for name, weight in reference.model.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            step = weight.abs().amax(dim=-1, keepdim=True) / 127
            weight.data = torch.round(weight / step) * step
    return reference


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_accelerators_forms_are_exact_for_the_rounded_weights(
    platform, family_model, monkeypatch, one_bucket
):
    """Only weights are rounded there. A TPU's experts go through `ragged_dot`."""
    monkeypatch.setattr(
        layout_planner, "Numerics", lambda dtype, _, int8: Numerics(dtype, platform, int8)
    )
    model = family_model("qwen3_moe")
    with LLM(model, **SMALL, quantization="int8", attention_backend="xla") as llm:
        for result in llm.generate(random_prompts(0, [1, 40]), greedy()):
            with_rounded_weights(model).check_greedy(result)


@each_path_xla_slow
def test_weights_stay_int8_and_logprobs_stay_close(backend, family_model, one_bucket):
    model = family_model("qwen2")
    with LLM(model, **SMALL, quantization="int8", attention_backend=backend) as llm:
        (result,) = llm.generate(random_prompts(0, [100]), greedy(0, prompt_logprobs=0))
        executor = llm._client.core.runner.executor
        held = jax.tree.leaves([executor.weights.layers, executor.weights.embed_and_head])
    assert {leaf.dtype.name for leaf in held if leaf.ndim > 1} == {"int8"}
    rows = Reference(model).logprobs(result.prompt_token_ids)
    errors = [
        e.logprob - r[e.token_id] for e, r in zip(result.prompt_logprobs[1:], rows, strict=False)
    ]
    assert 1e-4 < np.abs(errors).mean() < 0.1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU rounds activations")
@pytest.mark.parametrize("rows", [2, 16, 256])
def test_the_unsigned_product_is_exact_at_the_extremes(rows):
    rng = np.random.default_rng(0)
    a = rng.choice(np.uint8([0, 1, 128, 255]), (rows, 1536))
    b = rng.choice(np.int8([-127, -1, 0, 127]), (576, 1536))
    a[0], b[0], b[1] = 255, 127, -127
    np.testing.assert_array_equal(jax.jit(unsigned_dot)(a, b), a.astype(int) @ b.astype(int).T)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU rounds activations")
def test_processors_with_and_without_vnni_agree(monkeypatch):
    rng = np.random.default_rng(0)
    weight, scale = quantize_weights(rng.normal(size=(48, 64)))
    tensors, x = {"w.weight": weight, "w.scale": scale}, np.float32(rng.normal(1, 2, (5, 64)))
    results = []
    for present in False, True:
        monkeypatch.setattr(linear, "has_vnni", lambda present=present: present)
        layer = linear.Int8Linear(tensors, Numerics("float32", "cpu"), "w")
        results.append(jax.jit(lambda x, layer=layer: layer(x, None))(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], x @ (weight * scale[:, None]).T, atol=0.5)


def test_a_row_that_is_not_finite_stays_so():
    rows = np.float32([[1, np.nan], [np.inf, 1], [0, 0], [-254, 100]])
    steps, scales = quantize_weights(rows)
    restored = np.asarray(steps) * np.asarray(scales)[:, None]
    np.testing.assert_array_equal(restored, [[np.nan] * 2, [np.nan] * 2, [0, 0], [-254, 100]])
    steps, offsets, scales = quantize_activations(rows)
    np.testing.assert_allclose((steps + offsets) * scales, restored, atol=0.7)
