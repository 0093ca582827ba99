"""`lax.ragged_dot` for CUDA GPUs, in Triton. It reads only the experts that have rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ..tiling import MIN_DOT_SIZE, assign_tiles, exclusive_cumsum
from .launch import launch

MANY_ROWS = 32  # the wide tiling is used from this many rows an expert, on average


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


NARROW = Tiling(rows=16, columns=64, depth=128, warps=4, stages=4)
WIDE = Tiling(rows=64, columns=128, depth=64, warps=4, stages=3)


def ragged_dot(
    x: Float[Array, "rows in"],
    weight: Float[Array, "experts in out"],
    group_sizes: Int[Array, "experts"],
    interpret: bool,
    transposed: bool = False,
) -> Float[Array, "rows out"]:
    """The rows of `x` must be sorted by expert. int8 weights are upcast as they are read.

    If `transposed`, the weight is [experts, out, in].
    """
    (rows, inputs), experts, outputs = x.shape, len(weight), weight.shape[2 - transposed]
    tiling = WIDE if rows >= MANY_ROWS * experts else NARROW
    tiling = tiling._replace(
        columns=max(MIN_DOT_SIZE, math.gcd(tiling.columns, outputs)),
        depth=max(MIN_DOT_SIZE, math.gcd(tiling.depth * 2 // x.dtype.itemsize, inputs)),
    )
    tiles = row_tiles(group_sizes, rows, tiling.rows)
    return launch(
        grouped_matmul,
        [tiles, x, weight],
        [jax.ShapeDtypeStruct((rows, outputs), jnp.float32)],
        grid=tiles.shape[1] * -(-outputs // tiling.columns),
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
        inputs=inputs,
        outputs=outputs,
        tile_rows=tiling.rows,
        tile_columns=tiling.columns,
        depth=tiling.depth,
        transposed=transposed,
    )[0]


def row_tiles(group_sizes: Int[Array, "experts"], rows: int, size: int) -> Int[Array, "3 tiles"]:
    """Each tile's expert, its first row, and the expert's rows left, which are 0 in padding.

    A tile holds consecutive rows of one expert. Each expert may end in a partly filled tile.
    """
    max_tiles = min(rows, (rows - 1) // size + len(group_sizes))
    expert, nth, filled = assign_tiles(-(-group_sizes // size), max_tiles)
    rows_left = jnp.where(filled, group_sizes[expert] - nth * size, 0)
    return jnp.stack([expert, exclusive_cumsum(group_sizes)[expert] + nth * size, rows_left])


@triton.jit
def grouped_matmul(
    tiles: tl.tensor,  # from `row_tiles`
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    depth: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    """Padding rows and columns repeat the last real one, and so store the same result again."""
    strips = (outputs + tile_columns - 1) // tile_columns
    tile, field = tiles + tl.program_id(0) // strips, tl.num_programs(0) // strips
    expert, first, rows_left = tl.load(tile), tl.load(tile + field), tl.load(tile + 2 * field)
    if rows_left <= 0:
        return
    rows = (first + tl.minimum(tl.arange(0, tile_rows), rows_left - 1)).to(tl.int64)[:, None]
    columns = _block_indices(outputs, tile_columns, tl.program_id(0) % strips)[None, :]
    matrix = weight + expert.to(tl.int64) * inputs * outputs

    total = tl.zeros((tile_rows, tile_columns), tl.float32)
    for index in range((inputs + depth - 1) // depth):
        inner = _block_indices(inputs, depth, index)  # pyright: ignore[reportArgumentType]
        a = tl.load(x + rows * inputs + inner[None, :])
        if transposed:
            b = tl.load(matrix + columns.to(tl.int64) * inputs + inner[:, None])
        else:
            b = tl.load(matrix + inner[:, None] * outputs + columns)
        if inputs % depth:
            a = tl.where(index * depth + tl.arange(0, depth)[None, :] < inputs, a, tl.zeros_like(a))
        total = tl.dot(a, b.to(a.dtype), total, "ieee")
    tl.store(out + rows * outputs + columns, total)


@triton.jit
def _block_indices(size: tl.constexpr, block: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Clamp only if a block can overrun, as Triton then loses that the indices are contiguous."""
    indices = index * block + tl.arange(0, block)
    if size % block:
        indices = tl.minimum(indices, size - 1)
    return indices


def error_in_tolerances(
    numerics: Numerics, inputs: int, outputs: int, transposed: bool = False
) -> float:
    """Compare both tilings with NumPy, and return the largest error over the tolerance.

    Experts with no rows hold NaN, so the check fails if the kernel uses them.
    """
    # Shrink the matrices, but keep their remainders so that they are tiled in the same way.
    inputs, outputs = (min(size, 256 + size % 256) for size in (inputs, outputs))
    rng, errors = np.random.default_rng(0), []
    for group_sizes in np.array([[3, 0, 17, 1], [70, 0, 1, 64]], np.int32):
        x = rng.normal(0, inputs**-0.5 / 64, (group_sizes.sum(), inputs)).astype(numerics.dtype)
        weight = rng.uniform(-127, 127, (len(group_sizes), inputs, outputs))
        weight[group_sizes == 0] = 0 if numerics.int8 else np.nan
        weight = weight.astype("int8" if numerics.int8 else numerics.dtype)
        found = jax.jit(ragged_dot, static_argnums=(3, 4))(
            x,
            weight.mT if transposed else weight,
            group_sizes,
            numerics.platform == "cpu",
            transposed,
        )
        groups = np.split(x.astype(np.float64), group_sizes.cumsum()[:-1])
        expected = [
            group @ each.astype(np.float64) for group, each in zip(groups, weight, strict=True)
        ]
        errors.append(np.abs(np.asarray(found) - np.concatenate(expected)).max())
    return float(np.nan_to_num(np.max(errors) / 1e-4, nan=np.inf))
