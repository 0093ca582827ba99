import jax
import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu.sampler import SAMPLER_KERNELS
from tokenloom.sampling import Failure, SamplingParams, make_state
from tokenloom.sampling.ops.blocks import pad_vocab
from tokenloom.sampling.ops.gumbel import draw
from tokenloom.sampling.ops.sampler import XLA_KERNELS, choose

pytestmark = needs_cpu_kernels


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
    found = np.asarray(SAMPLER_KERNELS.penalise_and_mask(raw, counts, slots, rows, words))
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
    peaks, tokens, broken = SAMPLER_KERNELS.best(logits, logits)
    np.testing.assert_array_equal(tokens[:3], logits[:3].argmax(axis=1))
    np.testing.assert_array_equal(peaks[:3], logits[:3].max(axis=1))
    assert broken.tolist() == [False, False, False, True, True]


def test_scores_are_a_sorted_log_softmax():
    logits, tokens = np.round(3 * normal(0, 3, 1280), 1), np.int32([5, 1279, 700])
    logits[2, :700], logits[2, 705:] = -np.inf, -np.inf
    expected = logits - np.log(np.exp(np.float64(logits)).sum(axis=1, keepdims=True))
    scores = SAMPLER_KERNELS.score(logits, tokens)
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
    tokens, floors = jax.jit(SAMPLER_KERNELS.filter_and_draw)(logits, peaks, random, state)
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
    "kernels", [SAMPLER_KERNELS, XLA_KERNELS], ids=["native", "xla"]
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
