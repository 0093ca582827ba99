"""Computes a token's logprob and the top logprobs on the device, so only those go to the host."""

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
    # The token and the top entries go through one expression, so they round alike. Eval harnesses
    # test the token's logprob and the top one for exact equality.
    values = jnp.concatenate([pick(logits, tokens)[:, None], top], axis=1) - peak - log_total
    return TokenLogprobs(values[:, 0], top_ids, values[:, 1:])


def no_logprobs(rows: int) -> TokenLogprobs:
    """Return placeholders shaped like the result of `score`, for a batch that wants no logprobs."""
    shape = (rows, MAX_TOP_LOGPROBS)
    return TokenLogprobs(
        jnp.full(rows, jnp.nan, jnp.float32),
        jnp.full(shape, -1, jnp.int32),
        jnp.full(shape, jnp.nan, jnp.float32),
    )
