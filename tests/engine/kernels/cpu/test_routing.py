import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.config import Numerics
from tokenloom.engine.kernels.cpu.activation import ClampedSwiglu
from tokenloom.engine.kernels.cpu.linear import linear, pack
from tokenloom.engine.kernels.cpu.routing import add_gated, mix, route
from tokenloom.engine.layers.moe.router import NativeRouter, Router, RouterConfig

pytestmark = needs_cpu_kernels


@pytest.mark.parametrize("normalised", [False, True])
def test_routing_and_mixing(normalised):
    logits, outputs, live = 3 * normal(0, 10, 19), normal(1, 10, 4, 21), np.int32(10)
    logits[0], logits[9, 5] = 1, np.nan
    shares, chosen = route(logits, live, 4, normalised)
    best = np.argsort(-logits, kind="stable")[:, :4]
    expected = np.exp(np.take_along_axis(logits, best, 1))
    expected /= (expected if normalised else np.exp(logits)).sum(1, keepdims=True)
    expected[9] = np.nan
    np.testing.assert_array_equal(chosen[:9], best[:9])
    assert set(chosen[9].tolist()) <= set(range(19))
    mixed = np.einsum("rcs,rc->rs", outputs, expected)
    np.testing.assert_allclose(mix(outputs, shares, live), mixed, atol=1e-5)


def reference_choices(logits, config, correction, expert_scales):
    scores = expit(logits) if config.sigmoid else softmax(logits, axis=1)
    ranked = (scores + config.sigmoid * correction).reshape(len(logits), config.groups, -1)
    group_scores = np.sort(ranked)[..., -2:].sum(-1)
    losers = np.argsort(-group_scores, kind="stable")[:, config.groups_per_token :]
    ranked[np.arange(len(logits))[:, None], losers] = -np.inf
    ids = np.argsort(-ranked.reshape(logits.shape), kind="stable")[:, : config.experts_per_token]
    weights = np.take_along_axis(scores, ids, 1)
    weights /= weights.sum(1, keepdims=True) + 1e-20 if config.renormalize else 1
    return weights * config.routed_scale * (expert_scales[ids] if config.expert_scales else 1), ids


@pytest.mark.parametrize("router", [Router, NativeRouter])
@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": True, "router_bias": True, "expert_scales": True},
        {"renormalize": False, "sigmoid": True, "routed_scale": 2.5},
        {"renormalize": True, "sigmoid": True, "groups": 5, "groups_per_token": 2},
    ],
)
def test_a_router_chooses_as_numpy_does(router, options):
    config = RouterConfig(experts=35, experts_per_token=6, **options)
    # The correction is negative, so an expert that is ruled out must not merely score zero.
    correction = np.tile(0.2 * normal(0, 7), 5) - 2
    logits, bias, scales = 2 * normal(1, 40, 35), np.tile(normal(2, 7), 5), normal(3, 35)
    logits[0], logits[1], logits[2], logits[-1] = 1, np.tile(logits[1, :7], 5), -200, np.nan
    stored = {"router.weight": np.eye(35, dtype=np.float32), "router.bias": bias}
    stored |= {"router_correction.weight": correction, "expert_scales.weight": scales}
    tensors = {name: stored[name] for name in config.router_specs(35)}
    numerics = Numerics("float32", "cpu")
    weights, ids = jax.jit(lambda x: router(tensors, config, numerics)(x, np.int32(40)))(logits)
    biased = logits.astype(np.float64) + config.router_bias * bias
    expected, best = reference_choices(biased, config, correction, scales)
    np.testing.assert_array_equal(ids[:-1], best[:-1])
    np.testing.assert_allclose(weights, expected, atol=1e-4)
    assert set(ids[-1].tolist()) <= set(range(35))


def test_one_nan_logit_spoils_every_sigmoid_weight():
    logits = normal(0, 20, 20)
    np.fill_diagonal(logits, np.nan)
    weights, ids = route(logits, np.int32(20), 3, False, groups=(4, 2), correction=normal(1, 20))
    assert np.isnan(weights).all()
    assert set(np.ravel(ids).tolist()) <= set(range(20))


def test_a_gated_shared_expert_is_added():
    (routed, shared, x), gate = normal(0, 3, 9, 37), normal(1, 37)
    expected = routed + expit(x @ gate)[:, None] * shared
    np.testing.assert_allclose(add_gated(routed, shared, x, gate, np.int32(9)), expected, atol=1e-5)


def test_the_clamped_gate_cuts_off_large_values_and_keeps_nan():
    x, weight, bias = normal(0, 9, 24), normal(1, 42, 24), normal(2, 42)
    bias[3], bias[30], bias[5] = np.nan, np.nan, -1e4
    matrix = pack(weight, bias=bias, gated=True)
    y = linear(x, np.int32(9), matrix, 21, activation=ClampedSwiglu(1.702, 3.0), gated=True)
    gate, up = np.split(x @ weight.T + bias, 2, axis=1)
    gate = np.minimum(gate, 3)
    np.testing.assert_allclose(y, gate * expit(1.702 * gate) * (up.clip(-3, 3) + 1), atol=1e-4)
