"""The native CPU kernels against NumPy. `test_cpu_builds.py` runs this file on other builds too."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tokenloom.engine.attention import self_test
from tokenloom.engine.attention.cpu import NativeAttention
from tokenloom.engine.attention.self_test import Case, run_case
from tokenloom.engine.kernels.cpu import build, ops
from tokenloom.engine.tools.doctor.kernels import plain_attention
from tokenloom.sampling import Failure, SamplingParams, make_state
from tokenloom.sampling.ops.blocks import pad_vocab
from tokenloom.sampling.ops.gumbel import draw
from tokenloom.sampling.ops.sampler import XLA_KERNELS, choose

pytestmark = needs_cpu_kernels

# The weights' type, and the bits that activations are rounded to.
FORMATS = [(dtype, 32) for dtype in ops.DEPTHS] + [("int8", 16), ("int8", 8)]
each_format = pytest.mark.parametrize(("dtype", "bits"), FORMATS)
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@pytest.fixture(autouse=True)
def three_threads():
    build.load().tokenloom_set_threads(3)
    yield
    build.load().tokenloom_set_threads(build.thread_count())


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def weights(dtype, *shape):
    """As stored, their scales, and what they stand for."""
    if dtype != "int8":
        stored = (normal(1, *shape) / shape[-1] ** 0.5).astype(jnp.dtype(dtype))
        return stored, None, stored.astype(np.float64)
    stored = np.random.default_rng(1).integers(-127, 128, shape, np.int8)
    scale = np.float32((2 + normal(2, *shape[:-1]).clip(-1, 1)) / 150 / shape[-1] ** 0.5)
    return stored, scale, stored * np.float64(scale[..., None])


def rounded_to_8_bits(x):
    """To 255 levels that span each row and zero."""
    above, below = (np.maximum(side.max(-1, keepdims=True), 0) for side in (x, -x))
    scale = (above + below) / np.float32(254)
    zero = np.round((above - below) / (2 * scale))
    return np.float64((np.round(x * (1 / scale)) - zero).clip(-128, 127) + zero) * scale


def normed(x, weight, bias, eps):
    x = np.float64(x) if bias is None else x - np.float64(x).mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight + (
        0 if bias is None else bias
    )


@functools.partial(jax.jit, static_argnames=("outputs", "gated", "activation", "input_bits"))
def linear(x, live, weight, scale, bias=None, *, outputs, gated=False, **options):
    matrix = ops.pack(weight, scale, bias, gated=gated)
    return ops.linear(x, live, matrix, outputs, gated=gated, **options)


@each_format
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (64, 128), (130, 333)])
def test_a_product_of_any_shape_gives_each_row_the_same_bits(dtype, bits, outputs, inputs):
    x, (stored, scale, exact) = normal(0, 131, inputs) + 0.5, weights(dtype, outputs, inputs)
    product = functools.partial(
        linear, weight=stored, scale=scale, outputs=outputs, input_bits=bits
    )
    whole = np.asarray(product(x, 131))
    expected = (rounded_to_8_bits(x) if bits == 8 else x) @ exact.T
    np.testing.assert_allclose(whole, expected, atol=1e-3 if bits == 16 else 2e-5)
    for live in *range(15), 25, 100:
        moved = np.roll(x, -live, axis=0)
        moved[live:] = np.nan
        np.testing.assert_array_equal(product(moved, live)[:live], np.roll(whole, -live, 0)[:live])


@pytest.mark.parametrize("bits", [8, 16])
def test_integer_sums_do_not_overflow_at_the_extremes(bits):
    inputs = 28_672
    stored = np.repeat(np.int8([[127], [-127]]), inputs, axis=1)
    x = np.repeat(np.float32([[3], [-3], [0]]), inputs, axis=1)
    found = linear(x, 3, stored, np.ones(2, np.float32), outputs=2, input_bits=bits)
    np.testing.assert_allclose(found, np.float64(x) @ stored.T, rtol=1e-6)


@each_format
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(dtype, bits):
    x, (stored, scale, _) = normal(0, 5, 70), weights(dtype, 20, 70)
    sound = np.asarray(linear(x, 5, stored, scale, outputs=20, input_bits=bits))
    x[1, 69], x[3, 0] = np.nan, np.inf
    found = np.asarray(linear(x, 5, stored, scale, outputs=20, input_bits=bits))
    assert not np.isfinite(found[1::2]).any()
    np.testing.assert_array_equal(found[::2], sound[::2])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_product_with_its_norm_bias_activation_and_residual(activation, gated):
    x, residual, norm = normal(0, 9, 50), normal(3, 9, 21), (normal(4, 50), None, 0.1)
    stored, scale, exact = weights("int8", 21 * (1 + gated), 50)
    bias = np.linspace(-120, 120, len(stored), dtype=np.float32) ** 3 / 120**2

    @jax.jit
    def fused(x):
        options = {"activation": activation, "gated": gated, "residual": residual}
        matrix = ops.pack(stored, scale, bias, gated=gated)
        return ops.linear(x, np.int32(9), matrix, 21, norm=ops.NormWeights(*norm), **options)

    y = normed(x, *norm) @ exact.T + bias
    y = ACTIVATIONS[activation](y[:, :21]) * (y[:, 21:] if gated else 1)
    np.testing.assert_allclose(fused(x), residual + y, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", ops.DEPTHS)
def test_each_row_is_multiplied_by_its_own_experts_alone(dtype):
    stored, scale, exact = weights(dtype, 6, 37, 45)
    experts = np.random.default_rng(0).choice([0, 1, 1, 1, 1, 3, 5], (70, 3)).astype(np.int32)
    if scale is None:
        stored[[2, 4]] = np.nan
    for x in normal(0, 70, 45), normal(0, 70, 3, 45):
        found = linear(x, 66, stored, scale, outputs=37, experts=experts)
        expected = (exact[experts] @ x.reshape(70, -1, 45, 1))[..., 0]
        np.testing.assert_allclose(found[:66], expected[:66], atol=2e-5)


@pytest.mark.parametrize("dtype", ops.DEPTHS)
def test_an_embedding_is_read_back_from_its_packed_matrix(dtype):
    (stored, scale, exact), ids = weights(dtype, 53, 37), np.int32([0, 52, 16, 15, 16])
    found = jax.jit(lambda: ops.lookup(ops.pack(stored, scale), ids, 37))()
    np.testing.assert_allclose(found, exact[ids], rtol=1e-6)


@pytest.mark.parametrize("size", [1, 16, 75])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(size, centred):
    x, norm = normal(0, 19, size) + 3, (normal(1, size), normal(2, size) if centred else None, 0.01)
    found = ops.normalise(x, np.int32(19), ops.NormWeights(*norm))
    np.testing.assert_allclose(found, normed(x, *norm), atol=1e-5)


@pytest.mark.parametrize(("size", "rotated"), [(6, True), (80, True), (7, False)])
def test_heads_are_normed_rotated_and_scaled(size, rotated):
    qkv, angles = normal(0, 11, 10, size), normal(1, 11, 1, size // 2)
    norms = [ops.NormWeights(normal(seed, size), None, 0.01) for seed in (2, 3)]
    rotation = (np.cos(angles), np.sin(angles)) if rotated else None

    def expected(x, norm):
        x = normed(x, *norm)
        if not rotated:
            return x
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    q, k, v = ops.split_heads(qkv.reshape(11, -1), np.int32(11), (6, 2), norms, rotation, 0.3)
    np.testing.assert_allclose(q, 0.3 * expected(qkv[:, :6], norms[0]), atol=1e-5)
    np.testing.assert_allclose(k, expected(qkv[:, 6:8], norms[1]), atol=1e-5)
    np.testing.assert_array_equal(v, qkv[:, 8:])


@pytest.mark.parametrize("normalised", [False, True])
def test_routing_and_mixing(normalised):
    logits, outputs, live = 3 * normal(0, 10, 19), normal(1, 10, 4, 21), np.int32(10)
    logits[0], logits[9, 5] = 1, np.nan
    shares, chosen = ops.route(logits, live, 4, normalised)
    best = np.argsort(-logits, kind="stable")[:, :4]
    expected = np.exp(np.take_along_axis(logits, best, 1))
    expected /= (expected if normalised else np.exp(logits)).sum(1, keepdims=True)
    expected[9] = np.nan
    np.testing.assert_array_equal(chosen[:9], best[:9])
    assert set(chosen[9].tolist()) <= set(range(19))
    mixed = np.einsum("rcs,rc->rs", outputs, expected)
    np.testing.assert_allclose(ops.mix(outputs, shares, live), mixed, atol=1e-5)


ROWS = ((0, 1), (15, 1), (300, 1), (0, 37), (128, 1), (126, 5), (61, 140))
CASES = {
    "grouped": Case(8, 2, 32, "float32", rows=ROWS),
    "odd-sizes": Case(9, 3, 23, "float32", rows=ROWS),
    "bfloat16": Case(5, 1, 112, "bfloat16", rows=ROWS),
    "large-group": Case(50, 1, 4, "float32", window=1, rows=ROWS),
    "window-and-cap": Case(2, 2, 16, "float32", window=20, logit_softcap=1.5, rows=ROWS),
    "long-window": Case(2, 1, 64, "bfloat16", window=150, rows=ROWS),
}


@pytest.mark.parametrize("page_size", [1, 12, 16, 160])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_despite_nan_in_unused_pages(case, page_size):
    found = run_case(NativeAttention(page_size), case)
    np.testing.assert_allclose(found, plain_attention(case), atol=1e-5)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_gives_a_token_the_same_bits_in_any_chunk_and_page(case):
    whole = run_case(NativeAttention(16), replace(case, rows=((0, 290),)))
    for page_size, new in (16, 1), (6, 40):
        chunk = run_case(NativeAttention(page_size), replace(case, rows=((290 - new, new),)))
        np.testing.assert_array_equal(chunk, whole[-new:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_a_token_that_is_not_finite_reaches_only_the_tokens_that_see_it(part, dtype, monkeypatch):
    case = Case(2, 1, 8, dtype, window=10, rows=((0, 40),))
    expected, inputs = plain_attention(case), self_test.draw_inputs(case)
    inputs[0][part][20, 0, 3], expected[20:30] = np.nan, np.nan
    monkeypatch.setattr(self_test, "draw_inputs", lambda case: inputs)
    np.testing.assert_allclose(run_case(NativeAttention(16), case), expected, atol=1e-5)


def test_penalties_and_masks():
    rng, raw, slots = np.random.default_rng(0), normal(0, 3, 384), np.int32([3, 0, 2])
    counts = rng.choice([0, 0, 1, 5], (4, 384)).astype(np.int32)
    permitted, prompt = rng.random((3, 384)) < 0.8, rng.choice(384, 100).tolist()
    params = [
        SamplingParams(repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=-0.7),
        SamplingParams(),
        SamplingParams(presence_penalty=2),
    ]
    rows = make_state(params, [prompt] * 3, 384).rows
    words = np.packbits(permitted, axis=1, bitorder="little").view(np.int32)
    found = np.asarray(ops.SAMPLER_KERNELS.penalise_and_mask(raw, counts, slots, rows, words))
    for row, slot in enumerate(slots):
        expected = np.where(permitted[row], raw[row], -np.inf)
        seen, factor = np.union1d(prompt, counts[slot].nonzero()), params[row].repetition_penalty
        expected[seen] *= (factor or 1.0) ** -np.sign(expected[seen])
        expected -= (params[row].frequency_penalty or 0) * counts[slot]
        expected -= (params[row].presence_penalty or 0) * (counts[slot] > 0)
        np.testing.assert_allclose(found[row], expected, atol=1e-6)


def test_the_best_token_and_broken_rows():
    logits = normal(0, 5, 384)
    logits[1, [300, 130, 131]], logits[2], logits[3, 383], logits[4, 0] = 9, -np.inf, np.nan, np.inf
    peaks, tokens, broken = ops.SAMPLER_KERNELS.best(logits, logits)
    np.testing.assert_array_equal(tokens[:3], logits[:3].argmax(axis=1))
    np.testing.assert_array_equal(peaks[:3], logits[:3].max(axis=1))
    assert broken.tolist() == [False, False, False, True, True]


def test_scores_are_a_sorted_log_softmax():
    logits, tokens = np.round(3 * normal(0, 3, 1280), 1), np.int32([5, 1279, 700])
    logits[2, :700], logits[2, 705:] = -np.inf, -np.inf
    expected = logits - np.log(np.exp(np.float64(logits)).sum(axis=1, keepdims=True))
    scores = ops.SAMPLER_KERNELS.score(logits, tokens)
    np.testing.assert_allclose(scores.logprobs, expected[range(3), tokens], atol=1e-5)
    np.testing.assert_array_equal(scores.top_ids, np.argsort(-logits, kind="stable")[:, :20])
    np.testing.assert_allclose(scores.top_logprobs, -np.sort(-expected)[:, :20], atol=1e-5)


@pytest.mark.parametrize("vocab", [5, 9001])
def test_filters_keep_what_a_sort_keeps_and_a_seed_draws_what_xla_draws(vocab):
    rng, rows = np.random.default_rng(0), 300
    choices = {
        "temperature": [0.01, 0.7, 1.0, 2.5],
        "top_k": [0, 0, 1, 7, 40, 2000],
        "top_p": [1.0, 1.0, 1e-9, 0.5, 0.9, 0.99],
        "min_p": [0.0, 0.0, 0.001, 0.1, 1.0],
    }
    options = [{k: v[rng.integers(len(v))] for k, v in choices.items()} for _ in range(rows)]
    params = [SamplingParams(seed=row, **each) for row, each in enumerate(options)]
    state = make_state(params, [[0]] * rows, vocab).rows
    logits = np.array(pad_vocab(3 * normal(0, rows, vocab)))
    logits[::3, 1::2] = -np.inf
    peaks, random = logits.max(axis=1), np.ones(rows, bool)
    tokens, floors = jax.jit(ops.SAMPLER_KERNELS.filter_and_draw)(logits, peaks, random, state)
    gaps = (peaks[:, None] - logits) / np.asarray(state.temperature)[:, None]
    kept = np.where(logits >= np.asarray(floors)[:, None], -gaps, -np.inf)
    for row, each, found in zip(np.float64(logits), options, kept, strict=True):
        scores = (row - row.max()) / each["temperature"]
        order = np.argsort(-scores)[: each["top_k"] or None]
        shares = np.exp(scores[order]) / np.exp(scores[order]).sum()
        order = order[
            (shares.cumsum() - shares < each["top_p"]) & (shares >= each["min_p"] * shares[0])
        ]
        expected = np.zeros_like(scores)
        expected[order] = np.exp(scores[order])
        # Float32 sums place the edge of top-p to about a millionth of the mass, and no closer.
        assert np.abs(np.exp(found) - expected).sum() < 5e-6 * expected.sum()
    np.testing.assert_array_equal(tokens, jax.jit(draw)(kept, state.key, state.position))


each_sampler = pytest.mark.parametrize(
    "kernels", [ops.SAMPLER_KERNELS, XLA_KERNELS], ids=["native", "xla"]
)


def sample_with(kernels, logits, params):
    rows, vocab = logits.shape
    state, grammar = make_state(params, [[5]] * rows, vocab), np.full((rows, vocab // 32), -1)
    inputs = logits, state, np.int32(grammar), np.arange(rows)
    return jax.device_get(jax.jit(choose, static_argnums=4)(*inputs, kernels))


@each_sampler
def test_processed_logprobs_are_of_exactly_the_tokens_that_could_be_drawn(kernels):
    """The reciprocals of these temperatures are inexact, so a gap can round two ways."""
    common = {"top_k": 3, "top_logprobs": 5, "logprobs_mode": "processed_logprobs"}
    temperatures = np.linspace(0.3, 1.9, 400)
    params = [SamplingParams(temperature=t, seed=0, **common) for t in temperatures.tolist()]
    logits = 3 * normal(0, len(params), 256)
    sampled = sample_with(kernels, logits, params)
    expected = np.exp(-np.sort(-logits)[:, :5] / temperatures[:, None]) * [1, 1, 1, 0, 0]
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(np.exp(sampled.top_logprobs[:, :5]), expected, rtol=1e-4)
    assert np.isfinite(sampled.logprobs).all()


@each_sampler
def test_a_ban_on_a_logit_that_a_penalty_overflows_fails_that_row_alone(kernels):
    logits = normal(0, 2, 256)
    logits[0, 5] = 1e30
    options = {"top_p": 0.9, "repetition_penalty": 1e-300, "logit_bias": {5: -100}}
    sampled = sample_with(kernels, logits, [SamplingParams(**options)] * 2)
    assert sampled.tokens[0] == Failure.NO_TOKEN_LEFT
    assert sampled.tokens[1] >= 0
