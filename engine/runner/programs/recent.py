"""What the device knows of each sequence before the host does, and how a step is fitted to it."""

from typing import NamedTuple

import jax.numpy as jnp

from ....sampling.ops.verifier import NO_DRAFT
from ....sampling.shapes import Array, Int
from ...limits import Limits
from ..input_batch import FROM_DEVICE, InputBatch, fields


class Recent(NamedTuple):
    """A slot's last sampled tokens and its drafts lie in a ring, indexed by their positions.

    Drafters write there, and the forward pass and the verifier both read there. So those two cannot
    disagree on what was drafted. Every entry is a valid id.
    """

    tokens: Int[Array, "slots ring"]
    rejected: Int[Array, "slots"]  # of the drafts that the slot had when it was last sampled

    def read(self, slots: Array, positions: Array) -> Array:
        return self.tokens[slots, positions % self.tokens.shape[1]]

    def write(self, slots: Array, positions: Array, ids: Array, where: Array | bool) -> "Recent":
        # A failed sample is a negative id. Its request ends, but the next step is already launched.
        rows, columns = jnp.where(where, slots, len(self.tokens)), positions % self.tokens.shape[1]
        tokens = self.tokens.at[rows, columns].set(jnp.maximum(ids, 0), mode="drop")
        return self._replace(tokens=tokens)

    def drafts(
        self, slots: Array, lengths: Array, depths: Array, most: int
    ) -> Int[Array, "rows k"]:
        """The first `depths` drafts of each slot, which follow its `lengths` tokens."""
        places = jnp.arange(most)
        found = self.read(slots[:, None], lengths[:, None] + places)
        return jnp.where(places < depths[:, None], found, NO_DRAFT)


def ring_size(limits: Limits) -> int:
    """A draft model starts its round from the last two tokens."""
    return limits.max_drafts + 2 if limits.max_drafts else 1


def unpack(
    packed: Array, page_tables: list[Array], recent: Recent, limits: Limits, ids_ahead: int = 0
) -> tuple[InputBatch, list[Array]]:
    """Complete the host's batch with what only the device knows, and enter its new pages.

    Each id is that of the token `ids_ahead` places after its position.
    """
    batch = fields(packed, limits)
    # The page tables stay on the device. A new page is entered when the host first names it.
    columns = batch.positions // limits.page_size
    page_tables = [
        table.at[batch.token_slots, columns].set(batch.write_pages[index])
        for index, table in enumerate(page_tables)
    ]
    if limits.max_drafts:
        batch = _move_back(batch, batch.unsure * recent.rejected, page_tables, limits)
    on_device = recent.read(batch.token_slots, batch.positions + ids_ahead)
    ids = jnp.where(batch.ids == FROM_DEVICE, on_device, batch.ids)
    return batch._replace(ids=ids), page_tables


def _move_back(
    batch: InputBatch, by_slot: Int[Array, "slots"], page_tables: list[Array], limits: Limits
) -> InputBatch:
    """Earlier steps have named every earlier position, so its page is in the tables."""
    positions = batch.positions - by_slot[batch.token_slots]
    places = batch.token_slots, positions // limits.page_size
    batch = batch._replace(
        positions=positions,
        write_pages=[table[places] for table in page_tables],
        context_lengths=batch.context_lengths - by_slot[batch.row_slots],
    )
    if not limits.state_entries:
        return batch

    def swapped(entries: Array, slots: Array) -> Array:
        """As `StateEntries.rewind` will, once the host has read the step."""
        own, spare = batch.entries[slots, 0], batch.entries[slots, by_slot[slots]]
        return jnp.where(entries == own, spare, jnp.where(entries == spare, own, entries))

    return batch._replace(
        read_entries=swapped(batch.read_entries, batch.row_slots),
        write_entries=swapped(batch.write_entries, batch.token_slots),
    )
