"""Symmetric int8, with one float32 scale for each row."""

from collections.abc import Callable

import jax.numpy as jnp

from ...sampling.shapes import Array, Float, Int
from .tensors import SCALE, Spec


def quantise_rows(
    x: Float[Array, "*rows size"], widen_peak: Callable[[Array], Array] = lambda peak: peak
) -> tuple[Int[Array, "*rows size"], Float[Array, "*rows"]]:
    """A row that is not finite gets a scale of NaN, since int8 cannot hold one."""
    x = x.astype(jnp.float32)
    peak = widen_peak(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(axis=-1))
    steps = jnp.round(x * (127 / jnp.maximum(peak, 1e-30))[..., None])
    return steps.astype(jnp.int8), jnp.where(peak < jnp.inf, peak / 127, jnp.nan)


def quantise_block(tensors: dict[str, Array], specs: dict[str, Spec]) -> dict[str, Array]:
    """Each large matrix by output channel, unless it is int8 already."""
    tensors = dict(tensors)
    for name, spec in specs.items():
        if name.endswith(".weight") and spec.is_large and tensors[name].dtype != jnp.int8:
            scale = name.removesuffix(".weight") + SCALE
            tensors[name], tensors[scale] = quantise_rows(tensors[name])
    return tensors
