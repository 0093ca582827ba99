"""Matmuls in plain XLA, in the form that is exact and fast on each platform."""

import jax.numpy as jnp
from jax import lax

from ...sampling.shapes import Array, Float
from .vnni import unsigned_dot

# Up to this many rows, a CPU's float32 matmul is nearly twice as fast with the weights on the left.
FEW_ROWS = 64


def precision_for(x: Array) -> lax.Precision | None:
    """Accelerators round float32 inputs to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def dot(a: Float[Array, "m k"], b: Float[Array, "n k"]) -> Float[Array, "m n"]:
    """Compute `a @ b.T`, accumulating in float32, or in int32 for int8 inputs."""
    accumulator = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    contract_last = (((1,), (1,)), ((), ()))
    return lax.dot_general(
        a, b, contract_last, precision_for(a), preferred_element_type=accumulator
    )


def dot_on_cpu(x: Array, weight: Array) -> Array:
    if x.dtype == jnp.float32 and x.shape[0] <= FEW_ROWS:
        # The barrier stops XLA from folding the transpose back into the matmul.
        return lax.optimization_barrier(dot(weight, x)).T
    if x.shape[0] == 1:  # in a narrow dtype, one row takes a far slower path than two
        return dot_on_cpu(jnp.tile(x, (2, 1)), weight)[:1]
    return (unsigned_dot if x.dtype == jnp.uint8 else dot)(x, weight)
