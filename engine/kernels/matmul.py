"""Matmuls in plain XLA, in the form that is exact and fast on each platform."""

import jax
import jax.numpy as jnp
from jax import lax

from ...sampling.shapes import Array, Float
from ..config import Numerics
from .quantized import QuantizedMatrix, dequantize
from .vnni import unsigned_dot

# Up to this many rows, a CPU's float32 matmul is nearly twice as fast with the weights on the left.
FEW_ROWS = 64
# How many weights `quantized_dot` widens at once. A CPU's slab stays in its cache.
CPU_SLAB, ACCELERATOR_SLAB = 2**18, 2**24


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


def plain_product(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """Compute `a @ b`, accumulating in float32."""
    return jnp.dot(a, b, precision=precision_for(a), preferred_element_type=jnp.float32)


def needs_invariant_kernel(numerics: Numerics) -> bool:
    """cuBLAS may split each tile's sum differently, so a row's bits would depend on its place."""
    return numerics.batch_invariant and numerics.kernels == "gpu"


def invariant_gpu_dot(x: Array, weight: Array, numerics: Numerics, transposed: bool) -> Array:
    """Compute `x @ weight`, or `x @ weight.T`, with every sum in the order of its inputs."""
    from .gpu.grouped_matmul import ragged_dot  # Triton may be missing

    return ragged_dot(x, weight[None], jnp.array([len(x)]), numerics.platform == "cpu", transposed)


def dot_on_cpu(x: Array, weight: Array) -> Array:
    if x.dtype == jnp.float32 and x.shape[0] <= FEW_ROWS:
        # The barrier stops XLA from folding the transpose back into the matmul.
        return lax.optimization_barrier(dot(weight, x)).T
    if x.shape[0] == 1:  # in a narrow dtype, one row takes a far slower path than two
        return dot_on_cpu(jnp.tile(x, (2, 1)), weight)[:1]
    return (unsigned_dot if x.dtype == jnp.uint8 else dot)(x, weight)


def quantized_dot(
    x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, platform: str
) -> Float[Array, "rows outputs"]:
    """Compute `x @ matrix.T`, widening one slab of outputs at a time to the dtype of `x`."""
    on_cpu = platform == "cpu"
    slabs = -(-matrix.outputs * matrix.inputs // (CPU_SLAB if on_cpu else ACCELERATOR_SLAB))
    size = -(-matrix.outputs // slabs)

    def product(slab: QuantizedMatrix) -> Array:
        return (dot_on_cpu if on_cpu else dot)(x, dequantize(slab).astype(x.dtype))

    def add_slab(index: Array, y: Array) -> Array:
        # The barrier keeps XLA from widening a slab before it is done with the last one.
        stored, y = lax.optimization_barrier((matrix, y))
        start = jnp.minimum(index * size, matrix.outputs - size)  # the last slab may overlap
        slab = jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, start, size), stored)
        return lax.dynamic_update_slice_in_dim(y, product(slab), start, axis=1)

    if slabs == 1:
        return product(matrix)
    # On a GPU, the host would wait for each turn of a loop.
    y = jnp.zeros((len(x), matrix.outputs), jnp.float32)
    return lax.fori_loop(0, slabs, add_slab, y, unroll=platform == "gpu")
