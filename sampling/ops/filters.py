"""Top-k, top-p and min-p, as one cutoff for each row, found without sorting the vocabulary.

Everything here works on gaps: how far a token's logit lies below the best one, over the
temperature. A gap is never negative, so its float bits order as integers do, and a token's
unnormalised probability is exp(-gap).
"""

import jax.numpy as jnp
from jax import lax

from ..shapes import Array, Float, Int
from .blocks import largest, pick

# Most cutoffs fall among this many best tokens. The rest are bisected, to the same result.
CANDIDATES = 64


def find_cutoff(
    gaps: Float[Array, "rows vocab"],
    top_k: Int[Array, "rows"],
    top_p: Float[Array, "rows"],
    min_p: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """The largest gap that survives top-k, then top-p, then min-p. Ties at the edge all survive."""
    min_p_cutoff = jnp.abs(jnp.log(min_p))

    def by_rank_and_mass() -> Array:
        nearest = jnp.abs(largest(-gaps, CANDIDATES)[0])
        top_k_cutoff = _top_k_cutoff(gaps, nearest, top_k)
        ceiling = jnp.minimum(top_k_cutoff, min_p_cutoff)
        return lax.cond(
            (top_p < 1).any(),
            lambda: _top_p_cutoff(gaps, nearest, top_p, top_k_cutoff, ceiling),
            lambda: ceiling,
        )

    return lax.cond(((top_k > 0) | (top_p < 1)).any(), by_rank_and_mass, lambda: min_p_cutoff)


def _top_k_cutoff(
    gaps: Float[Array, "rows vocab"], nearest: Float[Array, "rows few"], top_k: Int[Array, "rows"]
) -> Float[Array, "rows"]:
    low = jnp.where(top_k > 0, pick(nearest, jnp.clip(top_k, 1, CANDIDATES) - 1), jnp.inf)
    high = jnp.where(top_k > CANDIDATES, jnp.inf, low)
    return _bisect(gaps, jnp.float32(1), top_k.astype(jnp.float32), low, high)


def _top_p_cutoff(
    gaps: Float[Array, "rows vocab"],
    nearest: Float[Array, "rows few"],
    top_p: Float[Array, "rows"],
    top_k_cutoff: Float[Array, "rows"],
    ceiling: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """The gap at which `top_p` of the mass left by top-k is reached, or `ceiling` if less."""
    weights = jnp.where(gaps <= top_k_cutoff[:, None], jnp.exp(-gaps), 0.0)
    target = top_p * weights.sum(axis=-1)
    reached = jnp.cumsum(jnp.exp(-nearest), axis=-1) >= target[:, None]
    found = reached.any(axis=-1)
    low = jnp.where(found, pick(nearest, reached.argmax(axis=-1)), nearest[:, -1])
    low = jnp.where(top_p < 1, jnp.minimum(low, ceiling), ceiling)
    return _bisect(gaps, weights, target, low, jnp.where(found & (top_p < 1), low, ceiling))


def _bisect(
    gaps: Float[Array, "rows vocab"],
    weights: Float[Array, "#rows #vocab"],
    target: Float[Array, "rows"],
    low: Float[Array, "rows"],
    high: Float[Array, "rows"],
) -> Float[Array, "rows"]:
    """The least gap in [low, high] within which the weights reach `target`, or else `high`.

    A row whose bounds are equal keeps them, so its neighbours cannot change its result. When all
    rows' are, the vocabulary is not read at all.
    """

    def narrow(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, probe = search
        within = gaps <= lax.bitcast_convert_type(probe, jnp.float32)[:, None]
        enough = jnp.where(within, weights, 0.0).sum(axis=-1) >= target
        low = jnp.where(enough, low, jnp.minimum(probe + 1, high))
        high = jnp.where(enough, probe, high)
        return low, high, low + (high - low) // 2

    low, high = (lax.bitcast_convert_type(bound, jnp.int32) for bound in (low, high))
    # Where another filter has set `high`, it is usually the answer, and one probe proves that.
    start = low, high, jnp.maximum(low, high - 1)
    _, cutoff, _ = lax.while_loop(lambda search: (search[0] < search[1]).any(), narrow, start)
    return lax.bitcast_convert_type(cutoff, jnp.float32)
