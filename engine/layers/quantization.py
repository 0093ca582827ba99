"""int8, with one float32 scale a row. It is NaN for a row that is not finite."""

from collections.abc import Callable

import jax.numpy as jnp

from ...sampling.shapes import Array, Float, Int

_TINY = 1e-30


def quantize_weights(
    x: Float[Array, "*rows size"],
) -> tuple[Int[Array, "*rows size"], Float[Array, "*rows"]]:
    """For weights: `x` is about `steps * scale`."""
    x = x.astype(jnp.float32)
    peak = _largest(jnp.abs(x))
    steps = jnp.round(x * (127 / jnp.maximum(peak, _TINY))[..., None])
    return steps.astype(jnp.int8), jnp.where(peak < jnp.inf, peak / 127, jnp.nan)


def quantize_activations(
    x: Float[Array, "rows size"], across_devices: Callable[[Array], Array] = lambda bound: bound
) -> tuple[Int[Array, "rows size"], Int[Array, "rows 1"], Float[Array, "rows 1"]]:
    """For activations, which lean to one side: `x` is about `(steps + offset) * scale`."""
    above, below = (across_devices(jnp.maximum(_largest(side), 0))[:, None] for side in (x, -x))
    scale = jnp.maximum(above + below, _TINY) / 254
    offset = jnp.round((above - below) / (2 * scale))
    steps = jnp.round(x * (1 / scale)) - offset  # the cast saturates
    return (
        steps.astype(jnp.int8),
        offset.astype(jnp.int32),
        jnp.where(scale < jnp.inf, scale, jnp.nan),
    )


def _largest(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), jnp.inf, x).max(axis=-1)
