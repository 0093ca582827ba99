"""The LoRA kernel of low_rank.h, and the layout of its factors."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from ....sampling.shapes import Array, Float, Int
from ..tiling import pad_axis
from .activation import Activation, activation_options
from .call import LANES, call, floats


class Panels(NamedTuple):
    """One adapter's factors for some fused projections. The kernel takes a stack of them."""

    a: Float[Array, "experts parts rank_panels inputs 16"]
    b: Float[Array, "experts panels rank 16"]
    ranks: Int[Array, "parts"]  # beyond these, the factors are zeros


def pack_factors(
    a: Sequence[Float[Array, "*experts rank inputs"]],
    b: Sequence[Float[Array, "*experts outputs rank"]],
) -> Panels:
    def to_panels(x: Array) -> Array:
        x = pad_axis(x.reshape(-1, *x.shape[-2:]), 1, LANES)
        return x.reshape(len(x), -1, LANES, x.shape[-1]).swapaxes(-1, -2)

    def rank_of(x: Array) -> Array:
        is_used = (x != 0).reshape(-1, x.shape[-1]).any(axis=0)
        return (is_used * jnp.arange(1, x.shape[-1] + 1)).max()

    return Panels(
        jnp.stack([to_panels(each) for each in a], axis=1),
        jnp.concatenate([to_panels(pad_axis(each, -1, LANES)) for each in b], axis=1),
        jnp.stack([rank_of(each) for each in b]),
    )


def add_low_rank(
    x: Float[Array, "rows *choices inputs"],
    base: Float[Array, "rows *choices columns"],
    num_valid: Array,
    slots: Int[Array, "rows"],
    stack: Panels,
    widths: Sequence[int],
    *,
    activation: Activation | None = None,
    residual: Array | None = None,
    experts: Int[Array, "rows choices"] | None = None,
) -> Float[Array, "rows *choices outputs"]:
    """`residual + activation(base + x @ a.T @ b.T)`, with the factors in each row's slot, if any.

    `widths` are the parts' shares of `base`. With an activation, two parts are gate and up.
    """
    gated = activation is not None and len(widths) == 2
    return call(
        "low_rank",
        floats(*base.shape[:-1], base.shape[-1] // (1 + gated)),
        *(x, base, num_valid, slots, experts, residual, *stack),
        options=(*activation_options(activation), gated, *widths),
        aliases=None if gated else {1: 0},
    )
