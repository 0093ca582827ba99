"""What attention means, in functions that every backend and kernel can use."""

import jax.numpy as jnp

from ...sampling.shapes import Array


def is_visible(query_position: Array, key_position: Array, window: int | None) -> Array:
    causal = key_position <= query_position
    return causal if window is None else causal & (key_position > query_position - window)


def oldest_seen(query_position: Array, window: int | None) -> Array | int:
    return 0 if window is None else jnp.maximum(query_position - window + 1, 0)


def soft_cap(x: Array, logit_softcap: float | None) -> Array:
    return x if logit_softcap is None else logit_softcap * jnp.tanh(x / logit_softcap)


def keep_faults_causal(keys: Array, values: Array) -> tuple[Array, Array]:
    """Move a value that is not finite into its key, where it reaches later tokens only.

    A weight of 0 does not cancel NaN, so it would reach earlier ones, whose pages others may share.
    """
    sound = jnp.isfinite(values)
    return jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)
