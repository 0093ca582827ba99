"""Times the sampling step for each option, beside a sampler that sorts."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....sampling import SamplingParams, bitmask, make_state, sample
from ....sampling.ops.blocks import pad_vocab
from ....sampling.ops.masks import keep_permitted, permitted_tokens
from ....sampling.ops.penalties import add_sparse, penalise
from ....sampling.ops.sampler import Sampled, advance, choose
from ....sampling.ops.state import SamplerState
from ....sampling.params import MAX_TOP_LOGPROBS
from ....sampling.shapes import Array
from ...distributed.devices import find_devices
from ...kernels.cpu.sampler import SAMPLER_KERNELS
from ...runner.layout import ModelLayout
from .ceilings import median_seconds, queue_depth

_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "top_k": {"top_k": 40},
    "top_p": {"top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "logit_bias": {"logit_bias": dict.fromkeys(range(32), -2)},
    "logprobs": {"top_logprobs": 5},
}


def sorting_sample(
    logits: Array, state: SamplerState, grammar: Array
) -> tuple[Sampled, SamplerState]:
    """The baseline: sort each row, filter it, and sample with noise for the whole vocabulary."""
    rows, raw = state.rows, pad_vocab(logits)
    grammar = jnp.pad(grammar, ((0, 0), (0, bitmask.word_count(raw.shape[1]) - grammar.shape[1])))
    scores = keep_permitted(penalise(raw, state.counts, rows), permitted_tokens(grammar, rows))
    scores = add_sparse(scores, rows.bias_ids, rows.bias_values, rows.bias_size)
    scores /= rows.temperature[:, None]
    ranked = -jnp.sort(-scores, axis=-1)
    in_top_k = (jnp.arange(raw.shape[1]) < rows.top_k[:, None]) | (rows.top_k[:, None] == 0)
    shares = jax.nn.softmax(jnp.where(in_top_k, ranked, -jnp.inf))
    kept = in_top_k & (shares.cumsum(axis=-1) - shares < rows.top_p[:, None])
    kept &= shares >= rows.min_p[:, None] * shares[:, :1]
    floor = jnp.where(kept, ranked, jnp.inf).min(axis=-1, keepdims=True)
    key = jax.random.fold_in(jax.random.key(0), rows.position[0])
    tokens = jax.random.categorical(key, jnp.where(scores >= floor, scores, -jnp.inf))
    logprobs, slots = jax.nn.log_softmax(raw), jnp.arange(len(raw))
    top, top_ids = jax.lax.top_k(logprobs, MAX_TOP_LOGPROBS)
    return Sampled(tokens, logprobs[slots, tokens], top_ids, top), advance(state, slots, tokens)


def _native_sample(
    logits: Array, state: SamplerState, grammar: Array
) -> tuple[Sampled, SamplerState]:
    slots = jnp.arange(len(logits))
    sampled = choose(logits, state, grammar, slots, SAMPLER_KERNELS)
    return sampled, advance(state, slots, sampled.tokens)


def _seconds(step: Any, rows: int, vocab: int, repeats: int, options: Mapping[str, Any]) -> float:
    """Times a sampler under a grammar's mask. The state is donated, as in the engine."""
    rng = np.random.default_rng(0)
    logits = jnp.asarray(rng.normal(0, 3, (rows, vocab)), jnp.float32)
    words = bitmask.grammar_word_count(vocab)
    grammar = jnp.asarray(rng.integers(-(2**31), 2**31, (rows, words)) | 1, jnp.int32)
    prompts = rng.integers(0, vocab, (rows, 128)).tolist()
    state = make_state([SamplingParams(**options)] * rows, prompts, vocab)
    program = jax.jit(step, donate_argnums=1)

    def once() -> Sampled:
        nonlocal state
        sampled, state = program(logits, state, grammar)
        return sampled

    return median_seconds(once, repeats, queue_depth())


def sampler_seconds(layout: ModelLayout, rows: int, options: Mapping[str, Any]) -> float:
    """The time of an engine's sampler, without the LM head, on one device's share of `rows`."""
    step = _native_sample if layout.numerics.native else sample
    return _seconds(step, -(-rows // layout.mesh.size), layout.arch.vocab_size, 9, options)


def bench_sampler(
    rows: int, vocab: int, repeats: int, everything: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield a timing for each option."""
    find_devices()

    def milliseconds(step: Any, options: Mapping[str, Any]) -> float:
        return round(1000 * _seconds(step, rows, vocab, repeats, options), 3)

    for name, options in _OPTIONS.items():
        yield {"options": name, "ms": milliseconds(sample, options)}
    # Top-p skips its search when min-p has already cut more, so also time it without min-p.
    for name, changes in ("everything", {}), ("everything but min_p", {"min_p": 0}):
        fast, slow = (
            milliseconds(step, {**everything, **changes}) for step in (sample, sorting_sample)
        )
        yield {
            "options": name,
            "ms": fast,
            "sorting_ms": slow,
            "times_faster": round(slow / fast, 1),
        }
