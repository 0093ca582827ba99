"""The matmul kernels of linear.h and quantized_linear.h, and the layouts of their weights."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ..quantized import VALUE_DTYPES, QuantizedMatrix, WeightFormat, dequantize
from ..tiling import pad_axis
from .activation import Activation, activation_options
from .call import LANES, call, floats
from .routing import mix
from .rowwise import NormWeights

# How many consecutive inputs of one output are contiguous in a panel: `kDepth` in formats.h.
DEPTHS = {"float32": 1, "float16": 1, "bfloat16": 2, "int8": 4}
# The bytes of one output in a line of quantized_linear.h, in the order of its `Kind`.
KINDS = {"int8": 4, "fp8": 2, "int4": 4, "fp4": 2}
INT8_OFFSET = 128  # that kernel's integers are unsigned


class Matrix(NamedTuple):
    """Weights in the layout of formats.h, from `pack`. A panel is 16 outputs.

    An int8 panel's last two lines hold its scales and its row sums. They are not separate arrays,
    since every argument of a compiled program adds dispatch time to each step.
    """

    weight: Float[Array, "*experts panels lines 16 depth"]
    bias: Float[Array, "*experts columns"] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedPanels:
    """Weights in the layout of quantized_linear.h, from `pack_quantized`."""

    values: Int[Array, "*experts panels lines 16 bytes"]
    scales: Float[Array, "*experts panels groups 16"]
    zeros: Int[Array, "*experts panels groups 16"] | None
    bias: Float[Array, "*experts columns"] | None
    format: WeightFormat = field(metadata={"static": True})


def pack(
    weight: Float[Array, "*experts outputs inputs"],
    scale: Float[Array, "*experts outputs"] | None = None,
    bias: Float[Array, "*experts outputs"] | None = None,
    *,
    gated: bool = False,
) -> Matrix:
    """Repack weights into panels. If `gated`, the outputs are the gate and then the up half."""
    depth = DEPTHS[weight.dtype.name]
    rows = pad_axis(weight, -1, LANES * depth)
    if scale is not None:
        footer = scale, weight.sum(axis=-1, dtype=jnp.int32)
        rows = jnp.concatenate([rows, *(lax.bitcast_convert_type(x, jnp.int8) for x in footer)], -1)
    return Matrix(_to_panels(rows, depth, gated), _pad_bias(bias, gated))


def pack_quantized(
    matrix: QuantizedMatrix,
    bias: Float[Array, "*experts outputs"] | None = None,
    *,
    gated: bool = False,
) -> QuantizedPanels:
    """As `pack`, for a matrix that keeps the format of its checkpoint."""
    form = matrix.format
    rows = pad_axis(lax.bitcast_convert_type(matrix.values, jnp.uint8), -1, LANES * form.bits // 8)
    return QuantizedPanels(
        _to_panels(rows ^ _offset(form), KINDS[form.kind], gated),
        _to_panels(matrix.scales, 1, gated)[..., 0],
        None if matrix.zeros is None else _to_panels(matrix.zeros, 1, gated)[..., 0],
        _pad_bias(bias, gated),
        form,
    )


def _offset(form: WeightFormat) -> int:
    return INT8_OFFSET if form.kind == "int8" else 0


def _to_panels(
    rows: Float[Array, "*experts outputs size"], depth: int, gated: bool
) -> Float[Array, "*experts panels lines 16 depth"]:
    shape = *rows.shape[:-2], -1, LANES, rows.shape[-1] // depth, depth
    return _pad_to_four_panels(rows, rows.ndim - 2, gated).reshape(shape).swapaxes(-3, -2)


def _pad_bias(bias: Array | None, gated: bool) -> Array | None:
    return None if bias is None else _pad_to_four_panels(bias, bias.ndim - 1, gated)


def _pad_to_four_panels(x: Array, axis: int, gated: bool) -> Array:
    before, after, parts = x.shape[:axis], x.shape[axis + 1 :], 2 if gated else 1
    padded = pad_axis(x.reshape(*before, parts, -1, *after), axis + 1, 4 * LANES // parts)
    return padded.reshape(*before, -1, *after)


def lookup(
    matrix: Matrix | QuantizedPanels, ids: Int[Array, "tokens"], inputs: int
) -> Float[Array, "tokens inputs"]:
    """Look up embeddings: rows of the matrix as it was before `pack`, dequantized."""
    if isinstance(matrix, QuantizedPanels):
        return _lookup_quantized(matrix, ids, inputs)
    lines = matrix.weight[ids // LANES, :, ids % LANES]
    rows = lines.reshape(len(ids), -1)[:, :inputs].astype(jnp.float32)
    if lines.dtype != jnp.int8:
        return rows
    # A kernel applies the scales: XLA may or may not fuse the multiply with a later add, and the
    # two round differently.
    scales = lax.bitcast_convert_type(lines[:, -2:-1], jnp.float32)
    return mix(rows[:, None], scales, jnp.int32(len(ids)))


def _lookup_quantized(matrix: QuantizedPanels, ids: Array, inputs: int) -> Array:
    form, parts = matrix.format, (matrix.values, matrix.scales, matrix.zeros)
    lines, scales, zeros = jax.tree.map(lambda x: x[ids // LANES, :, ids % LANES], parts)
    stored = lines.reshape(len(ids), -1)[:, : inputs * form.bits // 8] ^ _offset(form)
    values = lax.bitcast_convert_type(stored, VALUE_DTYPES[form.kind])
    rows = dequantize(QuantizedMatrix(values, scales, zeros, form))
    # Passing through a kernel keeps XLA from fusing the scales' multiply with a later add.
    return mix(rows[:, None], jnp.ones((len(ids), 1)), jnp.int32(len(ids)))


def linear(
    x: Float[Array, "rows *choices inputs"],
    num_valid: Array,
    matrix: Matrix | QuantizedPanels,
    outputs: int,
    *,
    norm: NormWeights | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    experts: Int[Array, "rows choices"] | None = None,
    input_bits: int = 32,
) -> Float[Array, "rows *choices outputs"]:
    """`residual + activation(norm(x) @ matrix.T * scale + bias)`.

    With `experts`, each row is multiplied by the matrix of each expert chosen for it. With an int8
    `Matrix`, each row is first quantized to `input_bits`: 8, 16, or 32 to stay in float32.
    """
    rows, norm = x.shape[:1] if experts is None else experts.shape, norm or NormWeights()
    if isinstance(matrix, QuantizedPanels):
        kernel, form = "quantized_linear", matrix.format
        weights = matrix.values, matrix.scales, matrix.zeros, matrix.bias
        zero = _offset(form) + (0 if form.has_zeros else form.default_zero)
        options = list(KINDS).index(form.kind), form.group_size or 0, zero
        words = matrix.values.shape[-3] * KINDS[form.kind] * 8 // form.bits
    else:
        kernel, weights, options = "linear", matrix, (input_bits,)
        words = matrix.weight.shape[-3] * matrix.weight.shape[-1]
    y, _ = call(
        kernel,
        (floats(*rows, outputs), floats(math.prod(rows), words)),
        *(x, num_valid, experts, norm.weight, norm.bias, residual, *weights),
        options=(norm.eps, *activation_options(activation), gated, *options),
    )
    return y
