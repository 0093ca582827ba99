"""The activation functions of an MLP, plain or gated."""

from functools import partial

import jax
import jax.numpy as jnp

from ...sampling.shapes import Array

_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activate(x: Array, activation: str, gated: bool) -> Array:
    """If `gated`, `x` is [gate, up] on its last axis, and the result `activation(gate) * up`."""
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = jnp.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * up
