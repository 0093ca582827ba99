"""Plans split-KV attention, as in Flash-Decoding, so that a GPU's thread blocks get equal work.

A tile is a run of consecutive query tokens of one row. Its visible keys are cut into splits, and a
longer context gets more splits. A work item is one tile and one split. It writes a partial result
for each of its tokens, and `merge_splits` combines them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...sampling.shapes import Array, Bool, Int
from ..kernels.masking import window_start
from ..kernels.tiling import assign_tiles, exclusive_cumsum
from .backend import AttentionMetadata


class WorkItems(NamedTuple):
    """Each item is a tile of queries and one split of its keys. The kernel reads by position."""

    slot: Int[Array, "items"]
    first_token: Int[Array, "items"]
    token_count: Int[Array, "items"]  # 0 in padding
    first_position: Int[Array, "items"]
    split: Int[Array, "items"]  # which of the tile's `splits` this item reads
    splits: Int[Array, "items"]
    first_partial: Int[Array, "items"]  # where its first token's partial result goes


class PartialIndex(NamedTuple):
    """Locates each token's partial results: that of split i is at `first + i * stride`.

    All fields are 0 for a token that is in no tile.
    """

    first: Int[Array, "tokens"]
    stride: Int[Array, "tokens"]
    splits: Int[Array, "tokens"]


def visible_blocks(
    first: Array, last: Array, block: int, window: int | None
) -> tuple[Array, Array]:
    """Return the range [begin, end) of key blocks that positions `first` to `last` attend to."""
    return lax.div(window_start(first, window), block), lax.div(last, block) + 1


class LaunchBounds(NamedTuple):
    """Upper bounds that hold for any batch of one shape, since a launch's grid is fixed."""

    span: int  # tokens in a tile
    tiles: int
    spare_items: int  # the most work items that splitting may add, beyond one for each tile
    first_partial: int  # where this launch's partial results start in the shared buffers

    def end_partial(self, tokens: int) -> int:
        return (
            self.first_partial + min(tokens, self.span * self.tiles) + self.span * self.spare_items
        )


def plan_splits(
    batch: AttentionMetadata,
    selected: Bool[Array, "rows"],
    bounds: LaunchBounds,
    block: int,
    window: int | None,
) -> tuple[WorkItems, PartialIndex]:
    """Cut the `selected` rows into tiles, and their visible keys into splits of whole blocks."""
    starts, span = batch.query_starts, bounds.span
    tiles_in_row = jnp.where(selected, -(-jnp.diff(starts) // span), 0)
    row, nth, filled = assign_tiles(tiles_in_row, bounds.tiles)
    first = starts[row] + nth * span
    size = jnp.where(filled, jnp.minimum(starts[row + 1] - first, span), 0)
    position = batch.positions[first]

    begin, end = visible_blocks(position, position + size - 1, block, window)
    blocks = jnp.where(filled, end - begin, 0)
    # A tile's split count is its share of `spare_items`, rounded up. Rounding adds less than one
    # item a tile, so the total fits in `tiles + spare_items`.
    per_split = -(-blocks.sum() // bounds.spare_items) if bounds.spare_items else blocks
    splits = -(-blocks // jnp.maximum(1, per_split))
    first_partial = bounds.first_partial + exclusive_cumsum(splits * size)
    tile, split, filled = assign_tiles(splits, bounds.tiles + bounds.spare_items)
    items = WorkItems(
        slot=batch.slots[row][tile],
        first_token=first[tile],
        token_count=jnp.where(filled, size[tile], 0),
        first_position=position[tile],
        split=split,
        splits=splits[tile],
        first_partial=first_partial[tile] + split * size[tile],
    )

    offset = jnp.arange(len(batch.positions))[:, None] - first
    within = (offset >= 0) & (offset < size)  # [tokens, tiles]
    return items, PartialIndex(
        *((within * each).sum(axis=1) for each in (first_partial + offset, size, splits))
    )
