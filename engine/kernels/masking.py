"""Causal and sliding-window masks and logit soft-capping, shared by the attention backends."""

import jax.numpy as jnp

from ...sampling.shapes import Array


def is_visible(query_position: Array, key_position: Array, window: int | None) -> Array:
    causal = key_position <= query_position
    return causal if window is None else causal & (key_position > query_position - window)


def window_start(query_position: Array, window: int | None) -> Array | int:
    """Return the first position that a query attends to."""
    return 0 if window is None else jnp.maximum(query_position - window + 1, 0)


def soft_cap(x: Array, logit_softcap: float | None) -> Array:
    return x if logit_softcap is None else logit_softcap * jnp.tanh(x / logit_softcap)


def move_nonfinite_to_keys(keys: Array, values: Array) -> tuple[Array, Array]:
    """Replace each non-finite value with 0 and its key with NaN, so the causal mask contains it.

    A weight of 0 does not cancel NaN, so a NaN value would corrupt earlier tokens too, and other
    requests may share those tokens' pages. A NaN key affects only the queries that attend to it.
    """
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
