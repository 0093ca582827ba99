"""How keys and values are rounded for the KV cache, and kept from spreading NaN."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float
from ..architecture.state import PagedState
from .backend import AttentionMetadata

FP8 = jnp.dtype("float8_e4m3fn")  # it has NaN, but no infinity
FP8_MAX = 448
_FLOATS_BY_SIZE = {4: jnp.dtype("float32"), 2: jnp.dtype("bfloat16"), 1: FP8}


def bits_dtype(dtype: DTypeLike) -> np.dtype:
    """The unsigned integer of this size. XLA never widens a cache that holds such raw bits."""
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


def from_stored(stored: Array) -> Array:
    """Read part of a cache as the floats that it holds."""
    return lax.bitcast_convert_type(stored, _FLOATS_BY_SIZE[stored.dtype.itemsize])


def to_stored(
    keys: Float[Array, "tokens kv_heads size"],
    values: Float[Array, "tokens kv_heads size"] | None,
    state: PagedState,
    cache_dtype: np.dtype,
) -> list[Array]:
    """Return the keys and the values, or a latent cache's keys alone, as a cache holds them.

    A value that is not finite becomes 0, and puts NaN in its key. A weight of 0 does not cancel
    NaN, so a NaN value would corrupt earlier tokens too, and other requests may share those tokens'
    pages. A NaN key affects only the queries that attend to it.
    """
    dtype = _FLOATS_BY_SIZE[cache_dtype.itemsize]

    def limit(x: Array) -> Array:
        if dtype != FP8:
            return x.astype(dtype)
        return jnp.where(jnp.isfinite(x), jnp.clip(x, -FP8_MAX, FP8_MAX), jnp.nan)

    if values is None:  # the NaN goes to the key's columns beyond the value
        values, rest = jnp.split(limit(keys), [state.value_size], axis=-1)
        finite = jnp.isfinite(values).all(axis=-1, keepdims=True)
        halves = jnp.where(finite, values, 0), jnp.where(finite, rest, jnp.nan)
        parts = [jnp.concatenate(halves, axis=-1)]
    else:
        keys, values = limit(keys), limit(values)
        finite = jnp.isfinite(values)
        parts = [jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)]
    return [lax.bitcast_convert_type(part.astype(dtype), cache_dtype) for part in parts]


def pad_columns(x: Array, width: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def scatter(cache: Array, tokens: Array, batch: AttentionMetadata) -> Array:
    """Write a step's tokens to a cache whose leading axes are [pages, page size]."""
    return cache.at[batch.write_pages, batch.positions % cache.shape[1]].set(tokens)
