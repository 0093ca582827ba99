"""Shares a step's attention out evenly among a GPU's thread blocks.

A tile is a run of one row's tokens. An item is a tile and one split of the keys that it sees, and
a tile that sees more has more splits. An item leaves a line of partial results for each of its
tokens.
"""

from typing import NamedTuple

import jax.numpy as jnp

from ...sampling.shapes import Array, Bool
from ..kernels.gpu.attention import Lines, WorkItems, blocks_seen
from ..kernels.tiling import deal, sums_before
from .backend import AttentionMetadata


class Room(NamedTuple):
    """Bounds that hold for any batch of one shape, since a launch's grid is fixed."""

    span: int  # tokens in a tile
    tiles: int
    spare_items: int  # what splitting may add
    first_partial: int

    def end_line(self, tokens: int) -> int:
        return (
            self.first_partial + min(tokens, self.span * self.tiles) + self.span * self.spare_items
        )


def share_out(
    batch: AttentionMetadata, taken: Bool[Array, "rows"], room: Room, block: int, window: int | None
) -> tuple[WorkItems, Lines]:
    """Cut the `taken` rows into tiles, and what they see into splits of whole blocks of keys."""
    starts, span = batch.query_starts, room.span
    row, nth, filled = deal(jnp.where(taken, -(-jnp.diff(starts) // span), 0), room.tiles)
    first = starts[row] + nth * span
    size = jnp.where(filled, jnp.minimum(starts[row + 1] - first, span), 0)
    position = batch.positions[first]

    begin, end = blocks_seen(position, position + size - 1, block, window)
    units = jnp.where(filled, end - begin, 0)
    # Rounding up gives each tile less than one item beyond its share of the spare ones.
    splits = -(-units // jnp.maximum(1, -(-units.sum() // room.spare_items)))
    line = room.first_partial + sums_before(splits * size)
    tile, split, filled = deal(splits, room.tiles + room.spare_items)
    items = WorkItems(
        slot=batch.slots[row][tile],
        first_token=first[tile],
        token_count=jnp.where(filled, size[tile], 0),
        first_position=position[tile],
        split=split,
        splits=splits[tile],
        first_partial=line[tile] + split * size[tile],
    )

    offset = jnp.arange(len(batch.positions))[:, None] - first
    within = (offset >= 0) & (offset < size)  # [tokens, tiles]
    return items, Lines(*((within * each).sum(axis=1) for each in (line + offset, size, splits)))
