"""The activation functions of an MLP, plain or gated."""

from functools import partial

import jax
import jax.numpy as jnp

from ...sampling.shapes import Array
from ..kernels.cpu.activation import Activation, ClampedSwiglu

_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activate(x: Array, activation: Activation, gated: bool) -> Array:
    """If `gated`, `x` is [gate, up] on its last axis, and the result `activation(gate) * up`."""
    if isinstance(activation, ClampedSwiglu):
        (gate, up), (alpha, limit) = jnp.split(x, 2, axis=-1), activation
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = jnp.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * up
