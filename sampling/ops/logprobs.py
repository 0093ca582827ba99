"""A token's logprob and its best alternatives, small enough to send to the host."""

from typing import NamedTuple

import jax.numpy as jnp

from ..params import MAX_TOP_LOGPROBS
from ..shapes import Array, Float, Int
from .blocks import largest, pick


class TokenLogprobs(NamedTuple):
    logprobs: Float[Array, "rows"]
    top_ids: Int[Array, "rows 20"]  # best first
    top_logprobs: Float[Array, "rows 20"]


def score(logits: Float[Array, "rows vocab"], tokens: Int[Array, "rows"]) -> TokenLogprobs:
    top, top_ids = largest(logits, MAX_TOP_LOGPROBS)
    peak = top[:, :1]
    log_total = jnp.log(jnp.exp(logits - peak).sum(axis=-1, keepdims=True))
    # One expression for both, since evals compare the token's value with the top one exactly.
    values = jnp.concatenate([pick(logits, tokens)[:, None], top], axis=1) - peak - log_total
    return TokenLogprobs(values[:, 0], top_ids, values[:, 1:])


def no_logprobs(rows: int) -> TokenLogprobs:
    shape = (rows, MAX_TOP_LOGPROBS)
    return TokenLogprobs(
        jnp.full(rows, jnp.nan, jnp.float32),
        jnp.full(shape, -1, jnp.int32),
        jnp.full(shape, jnp.nan, jnp.float32),
    )
