"""`lax.ragged_dot` for CUDA GPUs, in Pallas on Triton. It reads only the experts that have rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ..matmul import precision_for
from ..tiling import MIN_DOT_SIZE, assign_tiles, exclusive_cumsum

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
) -> Float[Array, "rows out"]:
    """The rows of `x` must be sorted by expert. int8 weights are upcast as they are read."""
    rows, (experts, inputs, outputs) = len(x), weight.shape
    tiling = WIDE if rows >= MANY_ROWS * experts else NARROW
    tiling = tiling._replace(
        columns=max(MIN_DOT_SIZE, math.gcd(tiling.columns, outputs)),
        depth=max(MIN_DOT_SIZE, math.gcd(tiling.depth * 2 // x.dtype.itemsize, inputs)),
    )
    # A tile holds consecutive rows of one expert. Each expert may end in a partly filled tile.
    max_tiles = min(rows, rows // tiling.rows + experts)
    expert, nth, filled = assign_tiles(-(-group_sizes // tiling.rows), max_tiles)
    rows_left = jnp.where(filled, group_sizes[expert] - nth * tiling.rows, 0)
    tiles = jnp.stack(
        [expert, exclusive_cumsum(group_sizes)[expert] + nth * tiling.rows, rows_left]
    )
    return pl.pallas_call(
        functools.partial(_multiply_tile, tiling=tiling),
        grid=(max_tiles * pl.cdiv(outputs, tiling.columns),),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), jnp.float32),
        compiler_params=triton.CompilerParams(tiling.warps, tiling.stages),
        interpret=interpret,
        name="ragged_dot",
    )(tiles, x, weight.reshape(-1, outputs))


def _multiply_tile(tiles: Any, x: Any, weight: Any, out: Any, *, tiling: Tiling) -> None:
    """Padding rows and columns repeat the last real one, and so store the same result again."""
    inputs, outputs = x.shape[1], out.shape[1]
    strips = pl.cdiv(outputs, tiling.columns)
    tile, strip = lax.div(pl.program_id(0), strips), lax.rem(pl.program_id(0), strips)
    expert, first, rows_left = (tiles[field, tile] for field in range(3))

    @pl.when(rows_left > 0)
    def _() -> None:
        rows = (first + jnp.minimum(jnp.arange(tiling.rows), rows_left - 1))[:, None]
        columns = _block_indices(outputs, tiling.columns, strip)[None, :]

        def add_block(index: Array, total: Array) -> Array:
            inner = _block_indices(inputs, tiling.depth, index)
            a, b = x[rows, inner[None, :]], weight[(expert * inputs + inner)[:, None], columns]
            if inputs % tiling.depth:
                a = jnp.where(
                    (index * tiling.depth + jnp.arange(tiling.depth) < inputs)[None], a, 0
                )
            return total + jnp.dot(
                a, b.astype(a.dtype), precision=precision_for(a), preferred_element_type=jnp.float32
            )

        zeros = jnp.zeros((tiling.rows, tiling.columns), jnp.float32)
        out[rows, columns] = lax.fori_loop(0, pl.cdiv(inputs, tiling.depth), add_block, zeros)


def _block_indices(size: int, block: int, index: Array) -> Int[Array, "block"]:
    """Clamp only if a block can overrun, as Triton then loses that the indices are contiguous."""
    indices = index * block + jnp.arange(block)
    return jnp.minimum(indices, size - 1) if size % block else indices


def error_in_tolerances(numerics: Numerics, inputs: int, outputs: int) -> float:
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
        found = jax.jit(ragged_dot, static_argnums=3)(
            x, weight, group_sizes, numerics.platform == "cpu"
        )
        groups = np.split(x.astype(np.float64), group_sizes.cumsum()[:-1])
        expected = [
            group @ each.astype(np.float64) for group, each in zip(groups, weight, strict=True)
        ]
        errors.append(np.abs(np.asarray(found) - np.concatenate(expected)).max())
    return float(np.nan_to_num(np.max(errors) / 1e-4, nan=np.inf))
