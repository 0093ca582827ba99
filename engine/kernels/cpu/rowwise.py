"""The kernels of rowwise.h."""

from typing import NamedTuple

import jax.numpy as jnp

from ....sampling.shapes import Array, Float
from .call import call, floats


class NormWeights(NamedTuple):
    """The weights of LayerNorm if there is a bias, or else of RMSNorm. No weight means no norm."""

    weight: Float[Array, "size"] | None = None
    bias: Float[Array, "size"] | None = None
    eps: float = 0.0


def normalise(x: Float[Array, "rows size"], num_valid: Array, norm: NormWeights) -> Array:
    return call("norm", floats(*x.shape), x, num_valid, norm.weight, norm.bias, options=[norm.eps])


def multiply_add(
    x: Float[Array, "rows size"],
    factor: Float[Array, "1"] | float,
    addend: Float[Array, "rows size"] | None,
    num_valid: Array,
) -> Float[Array, "rows size"]:
    """`x * factor + addend`. XLA would round that once or twice, depending on what it fuses."""
    return call("multiply_add", floats(*x.shape), x, jnp.float32(factor), addend, num_valid)
