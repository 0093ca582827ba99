"""Causal and sliding-window masks, soft-capping and sinks, shared by the attention backends."""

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


def sink_weight(sinks: Array | None, row_max: Array) -> Array | int:
    """Return what sinks add to a softmax's sum, whose weights are relative to `row_max`."""
    return 0 if sinks is None else jnp.exp(sinks - row_max)
