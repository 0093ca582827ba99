"""Products with quantized weights for TPUs, in Pallas, dense or grouped by expert.

A block is copied to VMEM as it is stored. It is widened there a slab at a time, and rounded to the
activations' dtype. The kernel keeps to what Mosaic has on every chip from v4 on: casts from int8
and FP8, arithmetic in 32 bits, and slices of whole registers. Mosaic has no float16, so such scales
are decoded from their bits.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from .. import quantized_check
from ..matmul import precision_for
from ..quantized import (
    Packed,
    QuantizedMatrix,
    WeightFormat,
    pack_nibbles,
    pack_padded,
    to_words,
    unpack_nibbles,
    widen_fp4,
)
from ..tiling import assign_tiles, exclusive_cumsum, pad_axis
from . import LANES
from .grouped_matmul import MAX_TILE_ROWS, VMEM_BYTES

NIBBLES = 8  # in a word
SLAB = 256  # the inputs that are widened at once, which fill the largest chips' matrix units
MIN_TILE_ROWS = 16  # a register of bfloat16
MAX_TILE_INPUTS, MAX_TILE_OUTPUTS = 4096, 512


class Tiling(NamedTuple):
    rows: int
    inputs: int
    outputs: int

    def vmem_bytes(self, itemsize: int, matrix: Packed) -> int:
        """Each block is double-buffered. A slab is counted four times, for its temporaries."""
        rows, inputs, outputs = self
        words = sum(each.shape[-2] for each in (matrix.scales, matrix.zeros) if each is not None)
        weights = outputs * (inputs * matrix.format.bits // 8 + 4 * words)
        return 2 * (weights + itemsize * rows * inputs) + 4 * 4 * outputs * (rows + SLAB)


class Visits(NamedTuple):
    """Each tile of rows is visited once for each expert that has rows in it. In scalar memory."""

    experts: Int[Array, "visits"]
    tiles: Int[Array, "visits"]
    starts: Int[Array, "visits"]  # the expert's rows, counted from the tile's first
    ends: Int[Array, "visits"]


def pack(matrix: QuantizedMatrix) -> Packed:
    """The values become [*experts, inputs, outputs], with 4-bit ones in words along the inputs.

    Of each 128 inputs, nibble n of the 16 words holds those from 16 n on. So a shift and a mask
    give whole registers of neighbouring inputs.
    """

    def arrange(values: Array) -> Array:
        if matrix.format.bits == 4:
            before = values.shape[:-1]
            codes = unpack_nibbles(values).reshape(*before, -1, NIBBLES, LANES // NIBBLES)
            values = to_words(pack_nibbles(codes.swapaxes(-1, -2).reshape(*before, -1)))
        return values.swapaxes(-1, -2)

    return pack_padded(matrix, LANES, arrange)


def choose_tiling(rows: int, experts: int, itemsize: int, matrix: Packed) -> Tiling:
    """A tile has twice an expert's even share of the rows, and the most weights that fit."""
    share = min(rows, MAX_TILE_ROWS, 2 * pl.cdiv(rows, experts))
    tile_rows = MIN_TILE_ROWS * pl.cdiv(share, MIN_TILE_ROWS)
    inputs, outputs = LANES * pl.cdiv(matrix.inputs, LANES), matrix.values.shape[-1]
    tilings = [
        Tiling(tile_rows, depth, min(outputs, width))
        for width in (MAX_TILE_OUTPUTS, 2 * LANES, LANES)
        for depth in range(MAX_TILE_INPUTS, 0, -LANES)
        if inputs % depth == 0
    ]
    fitting = (each for each in tilings if each.vmem_bytes(itemsize, matrix) <= VMEM_BYTES)
    return max(fitting, key=lambda each: each.inputs * each.outputs, default=tilings[-1])


def matmul(x: Float[Array, "rows in"], matrix: Packed) -> Float[Array, "rows out"]:
    return ragged_dot(x, matrix, jnp.array([len(x)]))


def ragged_dot(
    x: Float[Array, "rows in"], matrix: Packed, group_sizes: Int[Array, "experts"]
) -> Float[Array, "rows out"]:
    """The rows of `x` must be sorted by expert. Only the experts that have rows are read."""
    form, rows, outputs = matrix.format, len(x), matrix.values.shape[-1]
    tiling = choose_tiling(rows, len(group_sizes), x.dtype.itemsize, matrix)
    x = pad_axis(pad_axis(x, 0, tiling.rows), 1, LANES)
    visits, count = _plan_visits(group_sizes, len(x) // tiling.rows, tiling.rows)

    def of_expert(array: Array, height: int, follows_inputs: bool) -> pl.BlockSpec:
        def index(column: Array, visit: Array, step: Array, experts: Any, *_: Any) -> Any:
            return (experts[visit], step if follows_inputs else 0, column)[-array.ndim :]

        return pl.BlockSpec((None, height, tiling.outputs)[-array.ndim :], index)

    by_group = [each for each in (matrix.scales, matrix.zeros) if each is not None]
    y = pl.pallas_call(
        partial(_kernel, form),
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(visits),
            grid=(pl.cdiv(outputs, tiling.outputs), count, x.shape[1] // tiling.inputs),
            in_specs=[
                pl.BlockSpec(tiling[:2], lambda _, visit, step, *v: (v[1][visit], step)),
                of_expert(matrix.values, tiling.inputs // _inputs_in_row(form), True),
                [of_expert(each, each.shape[-2], False) for each in by_group],
            ],
            out_specs=pl.BlockSpec(tiling[::2], lambda column, visit, _, *v: (v[1][visit], column)),
            scratch_shapes=[pltpu.VMEM(tiling[::2], jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        name="quantized_matmul",
    )(*visits, x, matrix.values, by_group)
    return y[:rows, : matrix.outputs]


def _inputs_in_row(form: WeightFormat) -> int:
    return NIBBLES if form.bits == 4 else 1


def _plan_visits(sizes: Int[Array, "experts"], tiles: int, size: int) -> tuple[Visits, Array | int]:
    """Also return how many of the visits are not padding."""
    starts = exclusive_cumsum(sizes)
    ends = starts + sizes
    counts = jnp.where(sizes > 0, -(-ends // size) - starts // size, 0)
    expert, nth, _ = assign_tiles(counts, tiles + len(sizes) - 1)
    tile = jnp.minimum(starts[expert] // size + nth, tiles - 1)
    visits = Visits(expert, tile, starts[expert] - tile * size, ends[expert] - tile * size)
    return visits, tiles if len(sizes) == 1 else counts.sum()


def _kernel(
    form: WeightFormat,
    _experts: Any,
    _tiles: Any,
    starts: Any,
    ends: Any,
    x: Any,
    values: Any,
    by_group: list[Any],  # the scales, and any zero points, of all of these outputs' groups
    out: Any,
    total: Any,
) -> None:
    visit, step, depth = pl.program_id(1), pl.program_id(2), x.shape[1]

    @pl.when(step == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    def add_slab(index: Any, size: int = SLAB) -> None:
        def slab(inputs_in_row: int) -> Any:
            height = SLAB // inputs_in_row
            start = index * height
            start = start if isinstance(start, int) else pl.multiple_of(start, height)
            return pl.ds(start, size // inputs_in_row)

        weights = _widen(form, values[slab(_inputs_in_row(form)), :])
        weights = _scale(form, weights, step * depth + index * SLAB, *by_group)
        rows = x[:, slab(1)]
        total[...] += jnp.dot(
            rows,
            weights.astype(rows.dtype),
            precision=precision_for(rows),
            preferred_element_type=jnp.float32,
        )

    if depth >= SLAB:
        pl.loop(0, depth // SLAB)(add_slab)
    if depth % SLAB:
        add_slab(depth // SLAB, depth % SLAB)

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        y = total[...]
        if form.group_size is None:
            y *= _read_scales(by_group[0], 0, form.scale_dtype)
        row = lax.broadcasted_iota(jnp.int32, y.shape, 0)
        out[...] = jnp.where((starts[visit] <= row) & (row < ends[visit]), y, out[...])


def _widen(form: WeightFormat, stored: Array) -> Float[Array, "inputs outputs"]:
    if form.bits == 8:
        return (stored.astype(jnp.int32) if form.kind == "int8" else stored).astype(jnp.float32)
    shifted = [
        words >> 4 * nibble
        for words in jnp.split(stored, len(stored) * NIBBLES // LANES)
        for nibble in range(NIBBLES)
    ]
    codes = jnp.concatenate(shifted) & 15
    return widen_fp4(codes) if form.kind == "fp4" else codes.astype(jnp.float32)


def _scale(
    form: WeightFormat, weights: Array, first: Array, scales: Any, zeros: Any = None
) -> Array:
    """`first` is the index of the first input. A scale for all inputs is left for the sums."""
    span = math.gcd(form.group_size, LANES) if form.group_size else len(weights)
    parts = []
    for index, part in enumerate(jnp.split(weights, len(weights) // span)):
        group = lax.div(first + index * span, form.group_size) if form.group_size else 0
        if zeros is not None:
            part -= (_read_field(zeros, group, 8) << 24 >> 24).astype(jnp.float32)
        elif form.default_zero:
            part -= form.default_zero
        parts.append(
            part * _read_scales(scales, group, form.scale_dtype) if form.group_size else part
        )
    return jnp.concatenate(parts)


def _read_field(words: Any, group: Array | int, bits: int) -> Int[Array, "1 outputs"]:
    """Read one group's scales or zero points, into the low bits."""
    count = 32 // bits
    return words[pl.ds(lax.div(group, count), 1), :] >> lax.rem(group, count) * bits


def _read_scales(words: Any, group: Array | int, dtype: str) -> Float[Array, "1 outputs"]:
    fields = _read_field(words, group, 8 * jnp.dtype(dtype).itemsize)
    as_float = partial(lax.bitcast_convert_type, new_dtype=jnp.float32)
    if dtype == "uint8":
        return as_float((fields & 255) << 23)
    if dtype != "float16":
        return as_float(fields << 16 if dtype == "bfloat16" else fields)
    magnitude = fields & 0x7FFF
    denormal, normal = (
        magnitude.astype(jnp.float32) * 2.0**-24,
        as_float(magnitude << 13) * 2.0**112,
    )
    size = jnp.where(magnitude < 0x400, denormal, normal)
    return jnp.where(fields & 0x8000 == 0, size, -size)


def error_in_tolerances(
    numerics: Numerics, form: WeightFormat, inputs: int, outputs: int, grouped: bool
) -> float:
    """Compare with NumPy, on the tiles of a decode and of the largest prefill. Up to 1 passes."""

    def product(x: Array, matrix: QuantizedMatrix, *sizes: Array) -> Array:
        return (ragged_dot if grouped else matmul)(x, pack(matrix), *sizes)

    # The inputs stay whole, since they decide how much VMEM is used.
    outputs = min(outputs, MAX_TILE_OUTPUTS + outputs % MAX_TILE_OUTPUTS)
    cases = [[3, 0, 17, 1], [3, 0, 900, 197]] if grouped else [3, 600]
    return quantized_check.error_in_tolerances(
        product, form, numerics.dtype, inputs, outputs, cases
    )
