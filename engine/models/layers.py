"""The decoder's building blocks. Weights have the model's dtype; sums and norms are float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float

# Up to this many rows, a CPU multiplies in float32 nearly twice as fast with the weights first.
FEW_ROWS = 64


def project(x: Float[Array, "rows in"], weight: Float[Array, "out in"]) -> Float[Array, "rows out"]:
    """`x @ weight.T` in float32, in the form that is fastest on the platform being compiled for."""
    x = x.astype(weight.dtype)
    exact = weight.dtype == jnp.float32

    def dot(a: Array, b: Array) -> Array:
        # Accelerators round float32 inputs to fewer bits unless told not to.
        precision = lax.Precision.HIGHEST if exact else None
        contract_last = (((1,), (1,)), ((), ()))
        return lax.dot_general(a, b, contract_last, precision, preferred_element_type=jnp.float32)

    def on_cpu(x: Array, weight: Array) -> Array:
        if exact and x.shape[0] <= FEW_ROWS:
            # The barrier stops XLA from folding the transpose back into the product.
            return lax.optimization_barrier(dot(weight, x)).T
        if x.shape[0] == 1:  # a single bfloat16 row takes a far slower path than two
            return dot(jnp.tile(x, (2, 1)), weight)[:1]
        return dot(x, weight)

    return lax.platform_dependent(x, weight, cpu=on_cpu, default=dot)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.scale = nnx.Param(jnp.ones(size, jnp.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "rows size"]) -> Float[Array, "rows size"]:
        return (
            x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps) * self.scale[...]
        )
