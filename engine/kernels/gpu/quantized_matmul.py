"""Products with quantized weights for CUDA GPUs, in Triton, dense or grouped by expert.

Each tile of weights is widened and scaled in registers, and rounded to the activations' dtype.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from .. import quantized_check
from ..quantized import (
    Packed,
    QuantizedMatrix,
    WeightFormat,
    pack_nibbles,
    pack_padded,
    to_words,
    unpack_nibbles,
)
from ..tiling import pad_axis
from .grouped_matmul import Tiling, row_tiles
from .launch import launch

ALIGNMENT = 64  # inputs and outputs are padded to a multiple of this
# The first tiling that holds an expert's even share of the rows is used, or else the last.
TILINGS = (
    Tiling(rows=16, columns=64, depth=128, warps=4, stages=4),
    Tiling(rows=64, columns=64, depth=128, warps=4, stages=3),
    Tiling(rows=128, columns=128, depth=64, warps=8, stages=3),
)
FLOAT32_TILINGS = (Tiling(rows=16, columns=64, depth=64, warps=8, stages=2),)  # no tensor cores
# A product with fewer programs than this is also split by input. An H100 runs 132 or more at once.
ENOUGH_PROGRAMS = 256
MIN_SPLIT_INPUTS = 512


def pack(matrix: QuantizedMatrix) -> Packed:
    """The values become [*experts, outputs, words], in the order in which tensor cores take them.

    Four threads share an output, and take turns at pairs of its inputs. Of each 64 inputs, a
    thread's eight pairs lie together. A word has the first of each of its pairs in its low half
    and the second in its high half, from the top down.
    """
    bits = matrix.format.bits

    def arrange(values: Array) -> Array:
        codes = unpack_nibbles(values) if bits == 4 else values
        pairs = 16 // bits  # in a word
        codes = codes.reshape(*values.shape[:-1], -1, 8 // pairs, pairs, 4, 2)
        codes = jnp.einsum("...wpte->...twep", codes)[..., ::-1].reshape(*values.shape[:-1], -1)
        return to_words(pack_nibbles(codes) if bits == 4 else codes)

    return pack_padded(matrix, ALIGNMENT, arrange)


def matmul(x: Float[Array, "rows in"], matrix: Packed, interpret: bool) -> Float[Array, "rows out"]:
    return ragged_dot(x, matrix, jnp.array([len(x)]), interpret)


def ragged_dot(
    x: Float[Array, "rows in"], matrix: Packed, group_sizes: Int[Array, "experts"], interpret: bool
) -> Float[Array, "rows out"]:
    """The rows of `x` must be sorted by expert. Only the experts that have rows are read."""
    x, form = pad_axis(x, -1, ALIGNMENT), matrix.format
    (rows, inputs), outputs = x.shape, matrix.scales.shape[-1]
    tilings = FLOAT32_TILINGS if x.dtype == jnp.float32 else TILINGS
    tiling = next((each for each in tilings if rows <= each.rows * len(group_sizes)), tilings[-1])
    depth = math.gcd(tiling.depth, inputs)
    columns = math.gcd(tiling.columns, outputs)
    tiles = row_tiles(group_sizes, rows, tiling.rows)
    programs = tiles.shape[1] * outputs // columns
    splits = _splits(programs, inputs // depth, depth)
    (parts,) = launch(
        quantized_matmul,
        [tiles, x, matrix.values, matrix.scales, matrix.zeros],
        [jax.ShapeDtypeStruct((rows, splits, outputs), jnp.float32)],
        grid=programs * splits,
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
        kind=form.kind,
        bits=form.bits,
        inputs=inputs,
        outputs=outputs,
        scale_dtype=form.scale_dtype,
        scale_bits=8 * jnp.dtype(form.scale_dtype).itemsize,
        group_size=form.group_size or inputs,
        # With one span of 4-bit values in a tile, Triton would pass them through shared memory.
        span=math.gcd(form.group_size or depth, depth * form.bits // 8),
        tile_rows=tiling.rows,
        tile_columns=columns,
        depth=depth,
        splits=splits,
    )
    return parts.sum(axis=1)[:, : matrix.outputs]


def _splits(programs: int, steps: int, depth: int) -> int:
    """The fewest equal parts of the inputs that fill the card, or else the most that are long."""
    most = max(1, steps * depth // MIN_SPLIT_INPUTS)
    even = [count for count in range(1, most + 1) if steps % count == 0]
    return next((count for count in even if programs * count >= ENOUGH_PROGRAMS), even[-1])


@triton.jit
def quantized_matmul(
    tiles: tl.tensor,  # from `row_tiles`
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # or None
    out: tl.tensor,
    kind: tl.constexpr,
    bits: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    scale_dtype: tl.constexpr,
    scale_bits: tl.constexpr,
    group_size: tl.constexpr,
    span: tl.constexpr,  # this many inputs of a tile are sure to share a group
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    depth: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """The weights are the left operand, which is the one that Hopper can take from registers.

    Padding rows repeat the last real one, and so store the same result again.
    """
    strips, program = outputs // tile_columns, tl.program_id(0)
    tile, stride = tiles + program // (strips * splits), tl.num_programs(0) // (strips * splits)
    expert, first, rows_left = tl.load(tile), tl.load(tile + stride), tl.load(tile + 2 * stride)
    if rows_left <= 0:
        return
    rows = (first + tl.minimum(tl.arange(0, tile_rows), rows_left - 1)).to(tl.int64)[None, :]
    columns = (program // splits % strips * tile_columns + tl.arange(0, tile_columns))[:, None]
    split, expert = program % splits, expert.to(tl.int64)
    values += (expert * outputs + columns) * (inputs * bits // 32)
    groups: tl.constexpr = (inputs + group_size - 1) // group_size
    steps: tl.constexpr = inputs // depth // splits
    words: tl.constexpr = depth * bits // 32

    total = tl.zeros((tile_columns, tile_rows), tl.float32)
    for index in range(steps):
        step = split * steps + index
        stored = tl.load(values + step * words + tl.arange(0, words)[None, :])
        weights = _widen(stored, kind, bits, tile_columns, depth)
        group = (step * depth + tl.arange(0, depth // span)[None, :] * span) // group_size
        scale = _load_field(scales, expert, group, columns, groups, outputs, scale_bits)
        scale = _widen_scales(scale, scale_dtype)
        if kind == "int4" or kind == "int8":
            zero = 16.0 if kind == "int4" else 384.0
            if zeros is not None:
                stored_zero = _load_field(
                    zeros, expert, group, columns, groups, outputs, tl.constexpr(8)
                )
                zero += stored_zero.to(tl.int8).to(tl.float32)
            elif kind == "int4":
                zero += 8.0
            offset = _repeat(-zero * scale, tile_columns, depth, span)
            weights = weights * _repeat(scale, tile_columns, depth, span) + offset
        else:
            scale *= 256.0 if kind == "fp8" else 16384.0
            weights *= _repeat(scale, tile_columns, depth, span)
        a = tl.load(x + rows * inputs + step * depth + tl.arange(0, depth)[:, None])
        total = tl.dot(weights.to(a.dtype), a, total, "ieee")
    tl.store(out + (rows * splits + split) * outputs + columns, total)


@triton.jit
def _widen(
    words: tl.tensor,
    kind: tl.constexpr,
    bits: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Undo `pack`, and give float32: an int4 plus 16, an int8 plus 384, or a float scaled down.

    An integer is put in the mantissa of a float32, since a conversion has an eighth of the speed of
    a shift. A small float is spread over a float16, which is 2**8 or 2**14 times too small.
    """
    tops = tl.join(words, words << 8)
    if bits == 4:
        tops = tl.join(tops, tops << 4)
    if kind == "int4":
        wide = (tl.join(tops << 7, tops >> 9) & 0x780000 | 0x41800000).to(tl.float32, bitcast=True)
    elif kind == "int8":
        wide = (tl.join(tops << 7, tops >> 9) & 0x7F8000 ^ 0x43C00000).to(tl.float32, bitcast=True)
    else:
        magnitudes = tops >> 1 & 0x3F803F80 if kind == "fp8" else tops >> 3 & 0x0E000E00
        both = tops & ~0x7FFF7FFF | magnitudes
        halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
        wide = halves.to(tl.float16, bitcast=True).to(tl.float32)
    by_thread = tl.reshape(wide, (columns, depth // 64, 4, 8, 2))
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), (columns, depth))


@triton.jit
def _repeat(
    by_span: tl.tensor, columns: tl.constexpr, depth: tl.constexpr, span: tl.constexpr
) -> tl.tensor:
    if span < depth:
        each = tl.broadcast_to(by_span[:, :, None], (columns, depth // span, span))
        by_span = tl.reshape(each, (columns, depth))
    return by_span


@triton.jit
def _load_field(
    array: tl.tensor,
    expert: tl.tensor,
    group: tl.tensor,
    columns: tl.tensor,
    groups: tl.constexpr,
    outputs: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tensor:
    """Load scales or zeros, in the low bits. Triton would not prefetch anything below a word."""
    count: tl.constexpr = 32 // bits
    word = expert * ((groups + count - 1) // count) + group // count
    return tl.load(array + word * outputs + columns) >> group % count * bits


@triton.jit
def _widen_scales(fields: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == "float16":
        scales = fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif dtype == "uint8":
        scales = ((fields & 255) << 23).to(tl.float32, bitcast=True)
    else:
        scales = (fields << 16 if dtype == "bfloat16" else fields).to(tl.float32, bitcast=True)
    return scales


def error_in_tolerances(
    numerics: Numerics, form: WeightFormat, inputs: int, outputs: int, grouped: bool
) -> float:
    """Compare each tiling with NumPy, and return the largest error over the tolerance."""

    def product(x: Array, matrix: QuantizedMatrix, *sizes: Array) -> Array:
        kernel: Any = ragged_dot if grouped else matmul
        return kernel(x, pack(matrix), *sizes, numerics.platform == "cpu")

    # Shrink the matrices, but keep their remainders so that they are tiled in the same way.
    inputs, outputs = min(inputs, 1024 + inputs % 128), min(outputs, 128 + outputs % 128)
    cases = [[3, 0, 17], [70, 0, 1], [140, 0, 60]] if grouped else [3, 40, 150]
    return quantized_check.error_in_tolerances(
        product, form, numerics.dtype, inputs, outputs, cases
    )
