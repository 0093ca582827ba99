"""Top-k, top-p and min-p as one cutoff for each row, found without sorting the vocabulary.

The functions work on gaps: gap = (max logit - logit) / temperature, so a token's unnormalised
probability is exp(-gap). A gap is never negative, so its float32 bits sort as integers do, which
makes bisection on them exact.
"""

import jax.numpy as jnp
from jax import lax

from ..shapes import Array, Float, Int
from .blocks import largest, pick

# Most cutoffs lie among a row's best CANDIDATES tokens and are read from those. Any other is found
# by bisection over the whole vocabulary, which gives the same result.
CANDIDATES = 64


def find_cutoff(
    gaps: Float[Array, "rows vocab"],
    top_k: Int[Array, "rows"],
    top_p: Float[Array, "rows"],
    min_p: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """Return the largest gap kept by top-k, then top-p, then min-p. Ties at the cutoff are kept.

    A `top_k` of 0, a `top_p` of 1 and a `min_p` of 0 each keep every token.
    """
    min_p_cutoff = jnp.abs(jnp.log(min_p))

    def with_top_k_and_top_p() -> Array:
        best_gaps = jnp.abs(largest(-gaps, CANDIDATES)[0])
        top_k_cutoff = _top_k_cutoff(gaps, best_gaps, top_k)
        ceiling = jnp.minimum(top_k_cutoff, min_p_cutoff)
        return lax.cond(
            (top_p < 1).any(),
            lambda: _top_p_cutoff(gaps, best_gaps, top_p, top_k_cutoff, ceiling),
            lambda: ceiling,
        )

    return lax.cond(((top_k > 0) | (top_p < 1)).any(), with_top_k_and_top_p, lambda: min_p_cutoff)


def _top_k_cutoff(
    gaps: Float[Array, "rows vocab"],
    best_gaps: Float[Array, "rows candidates"],
    top_k: Int[Array, "rows"],
) -> Float[Array, "rows"]:
    low = jnp.where(top_k > 0, pick(best_gaps, jnp.clip(top_k, 1, CANDIDATES) - 1), jnp.inf)
    high = jnp.where(top_k > CANDIDATES, jnp.inf, low)
    return _bisect(gaps, jnp.float32(1), top_k.astype(jnp.float32), low, high)


def _top_p_cutoff(
    gaps: Float[Array, "rows vocab"],
    best_gaps: Float[Array, "rows candidates"],
    top_p: Float[Array, "rows"],
    top_k_cutoff: Float[Array, "rows"],
    ceiling: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """Return the gap that covers `top_p` of the mass left by top-k, capped at `ceiling`."""
    weights = jnp.where(gaps <= top_k_cutoff[:, None], jnp.exp(-gaps), 0.0)
    target = top_p * weights.sum(axis=-1)
    reached = jnp.cumsum(jnp.exp(-best_gaps), axis=-1) >= target[:, None]
    found = reached.any(axis=-1)
    low = jnp.where(found, pick(best_gaps, reached.argmax(axis=-1)), best_gaps[:, -1])
    low = jnp.where(top_p < 1, jnp.minimum(low, ceiling), ceiling)
    return _bisect(gaps, weights, target, low, jnp.where(found & (top_p < 1), low, ceiling))


def _bisect(
    gaps: Float[Array, "rows vocab"],
    weights: Float[Array, "#rows #vocab"],
    target: Float[Array, "rows"],
    low: Float[Array, "rows"],
    high: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """Return the smallest gap in [low, high] at which the cumulative weight reaches `target`.

    The result is `high` if there is none. A row with low == high keeps that value, so the other
    rows of the batch cannot change its result. If that is true of every row, the vocabulary is not
    read.
    """

    def narrow(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, probe = search
        within = gaps <= lax.bitcast_convert_type(probe, jnp.float32)[:, None]
        enough = jnp.where(within, weights, 0.0).sum(axis=-1) >= target
        low = jnp.where(enough, low, jnp.minimum(probe + 1, high))
        high = jnp.where(enough, probe, high)
        return low, high, low + (high - low) // 2

    low, high = (lax.bitcast_convert_type(bound, jnp.int32) for bound in (low, high))
    # When another filter has set `high`, that is usually the answer. Probing just below it first
    # confirms this in one pass.
    start = low, high, jnp.maximum(low, high - 1)
    _, cutoff, _ = lax.while_loop(lambda search: (search[0] < search[1]).any(), narrow, start)
    return lax.bitcast_convert_type(cutoff, jnp.float32)
