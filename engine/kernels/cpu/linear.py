"""The matmul kernel of linear.h, and the layout of its weights."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ....sampling.shapes import Array, Float, Int
from .activation import ACTIVATIONS
from .call import LANES, call, floats, pad_axis
from .routing import mix
from .rowwise import NormWeights

# How many consecutive inputs of one output are contiguous in a panel: `kDepth` in formats.h.
DEPTHS = {"float32": 1, "float16": 1, "bfloat16": 2, "int8": 4}


class Matrix(NamedTuple):
    """Weights in the layout of formats.h, from `pack`. A panel is 16 outputs.

    An int8 panel's last two lines hold its scales and its row sums. They are not separate arrays,
    since every argument of a compiled program adds dispatch time to each step.
    """

    weight: Float[Array, "*experts panels lines 16 depth"]
    bias: Float[Array, "*experts columns"] | None


def pack(
    weight: Float[Array, "*experts outputs inputs"],
    scale: Float[Array, "*experts outputs"] | None = None,
    bias: Float[Array, "*experts outputs"] | None = None,
    *,
    gated: bool = False,
) -> Matrix:
    """Repack weights into panels. If `gated`, the outputs are the gate and then the up half."""
    axis, depth = weight.ndim - 2, DEPTHS[weight.dtype.name]

    def pad_to_four_panels(x: Array) -> Array:
        before, after, parts = x.shape[:axis], x.shape[axis + 1 :], 2 if gated else 1
        padded = pad_axis(x.reshape(*before, parts, -1, *after), axis + 1, 4 * LANES // parts)
        return padded.reshape(*before, -1, *after)

    rows = pad_axis(weight, -1, LANES * depth)
    if scale is not None:
        footer = scale, weight.sum(axis=-1, dtype=jnp.int32)
        rows = jnp.concatenate([rows, *(lax.bitcast_convert_type(x, jnp.int8) for x in footer)], -1)
    shape = *weight.shape[:axis], -1, LANES, rows.shape[-1] // depth, depth
    panels = pad_to_four_panels(rows).reshape(shape).swapaxes(-3, -2)
    return Matrix(panels, None if bias is None else pad_to_four_panels(bias))


def lookup(matrix: Matrix, ids: Int[Array, "tokens"], inputs: int) -> Float[Array, "tokens inputs"]:
    """Look up embeddings: rows of the matrix as it was before `pack`, dequantized."""
    lines = matrix.weight[ids // LANES, :, ids % LANES]
    rows = lines.reshape(len(ids), -1)[:, :inputs].astype(jnp.float32)
    if lines.dtype != jnp.int8:
        return rows
    # A kernel applies the scales: XLA may or may not fuse the multiply with a later add, and the
    # two round differently.
    scales = lax.bitcast_convert_type(lines[:, -2:-1], jnp.float32)
    return mix(rows[:, None], scales, jnp.int32(len(ids)))


def linear(
    x: Float[Array, "rows *choices inputs"],
    num_valid: Array,
    matrix: Matrix,
    outputs: int,
    *,
    norm: NormWeights | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    experts: Int[Array, "rows choices"] | None = None,
    input_bits: int = 32,
) -> Float[Array, "rows *choices outputs"]:
    """`residual + activation(norm(x) @ matrix.T * scale + bias)`.

    With `experts`, each row is multiplied by the matrix of each expert chosen for it. With int8
    weights, each row is first quantized to `input_bits`: 8, 16, or 32 to stay in float32.
    """
    rows, norm = x.shape[:1] if experts is None else experts.shape, norm or NormWeights()
    lines, _, depth = matrix.weight.shape[-3:]
    scratch = floats(math.prod(rows), lines * depth)
    y, _ = call(
        "linear",
        (floats(*rows, outputs), scratch),
        *(x, num_valid, experts, norm.weight, norm.bias, *matrix, residual),
        options=(norm.eps, ACTIVATIONS.index(activation), gated, input_bits),
    )
    return y
