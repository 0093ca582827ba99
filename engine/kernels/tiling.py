"""Pads arrays to whole tiles, and maps variable tile counts onto a fixed grid."""

from typing import NamedTuple

import jax.numpy as jnp

from ...sampling.shapes import Array, Bool, Int

MIN_DOT_SIZE = 16  # Triton's minimum for every dimension of a dot, and so of a tile


class TileAssignment(NamedTuple):
    owner: Int[Array, "grid"]  # the row or expert that owns the tile; in range even in padding
    nth: Int[Array, "grid"]  # the tile's index among its owner's tiles
    filled: Bool[Array, "grid"]  # false in padding


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_axis(x: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths)


def exclusive_cumsum(counts: Int[Array, "n"]) -> Int[Array, "n"]:
    """Sum the counts before each one, as a masked reduction: a GPU fuses that, unlike `cumsum`."""
    index = jnp.arange(len(counts))
    return jnp.where(index < index[:, None], counts, 0).sum(axis=1)


def assign_tiles(counts: Int[Array, "owners"], grid_size: int) -> TileAssignment:
    """Give owner i the next `counts[i]` tiles. `grid_size` must be at least `counts.sum()`."""
    tile, starts = jnp.arange(grid_size), exclusive_cumsum(counts)
    owner = jnp.minimum((starts + counts <= tile[:, None]).sum(axis=1), len(counts) - 1)
    return TileAssignment(owner, tile - starts[owner], tile < counts.sum())
