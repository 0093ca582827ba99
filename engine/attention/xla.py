"""Paged attention in plain XLA, blockwise with an online softmax. It runs on every platform.

Queries are cut into tiles: one decode token, a few tokens of a row with drafts, or many of a
prefill chunk. The first two kinds run in groups. The loops over groups and over blocks of keys have
dynamic trip counts, so the work follows the real context lengths and not the size of the pool or of
the page table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from ..architecture.state import PagedState
from ..kernels.masking import is_visible, sink_weight, soft_cap, window_start
from ..kernels.tiling import assign_tiles, round_up
from ..limits import RESERVED_PAGE
from .backend import AttentionMetadata
from .storage import bits_dtype, from_stored, to_stored


class Tiles(NamedTuple):
    """Query tiles, in groups that run together. A tile's queries belong to one sequence."""

    groups: Int[Array, ""]  # how many leading groups are not padding
    slots: Int[Array, "groups tiles"]
    tokens: Int[Array, "groups tiles queries"]  # out of range in padding
    positions: Int[Array, "groups tiles queries"]  # -1 in padding


class Plan(NamedTuple):
    batch: AttentionMetadata
    decode: Tiles | None
    drafts: Tiles | None
    prefill: Tiles | None


@dataclass(frozen=True)
class XlaAttention:
    name: ClassVar[str] = "xla"
    page_size: int
    # An accelerator wants few, large operations.
    decode_rows: int = 64
    decode_keys: int = 512
    draft_tiles: int = 16  # in a group
    draft_queries: int = 8
    prefill_queries: int = 512
    prefill_keys: int = 1024
    # Every row is then cut into the tiles of drafts, so all tokens go through the same products.
    # Blocks of keys always start at fixed positions, and one that is all masked adds exactly 0.
    batch_invariant: bool = False

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        # The cache holds raw bits, since a CPU widens a whole bfloat16 array to scatter into it.
        return jax.ShapeDtypeStruct((pages, *self._page_shape(state)), bits_dtype(dtype))

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> Plan:
        if self.batch_invariant:
            tiles = _cut_rows(batch, 0, batch.row_count, self.draft_queries, self.draft_tiles)
            return Plan(batch, None, tiles, None)
        first, drafts = batch.decode_count, None
        if batch.draft_count is not None:
            end = first + batch.draft_count
            drafts, first = _cut_rows(batch, first, end, self.draft_queries, self.draft_tiles), end
        prefill = _cut_rows(batch, first, batch.row_count, self.prefill_queries, group=1)
        return Plan(batch, self._decode_tiles(batch), drafts, prefill)

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: Plan,
        state: PagedState,
    ) -> tuple[Array, Plan]:
        parts, batch = to_stored(keys, values, state, cache.dtype), plan.batch
        return self._store(cache, batch.write_pages, batch.positions % self.page_size, parts), plan

    def attend(
        self,
        cache: Array,
        queries: Float[Array, "tokens heads size"],
        sinks: Float[Array, "heads"] | None,
        plan: Plan,
        state: PagedState,
    ) -> Float[Array, "tokens heads value_size"]:
        if self.batch_invariant:
            out = jnp.zeros((*queries.shape[:2], state.value_size), jnp.float32)
        else:
            out = self._attend_decodes(cache, queries, sinks, plan, state)
        if len(queries) > 1 or self.batch_invariant:  # a lone token is always a decode
            table, block = plan.batch.page_table, self.prefill_keys
            attend = partial(self._attend_group, cache, table, block, state, sinks)
            for tiles in filter(None, (plan.drafts, plan.prefill)):
                out = self._attend_tiles(out, queries, tiles, attend)
        return out.astype(queries.dtype)

    def _attend_decodes(
        self, cache: Array, queries: Array, sinks: Array | None, plan: Plan, state: PagedState
    ) -> Float[Array, "tokens heads value_size"]:
        """Attend the decode rows. The result is float32, and zero for all other tokens."""
        table, block = plan.batch.page_table, self.decode_keys
        attend = partial(self._attend_group, cache, table, block, state, sinks)
        out = jnp.zeros((*queries.shape[:2], state.value_size), jnp.float32)
        assert plan.decode is not None
        return self._attend_tiles(out, queries, plan.decode, attend)

    # Only the next three methods know the cache layout.

    def _page_shape(self, state: PagedState) -> tuple[int, ...]:
        return self.page_size, state.kv_heads, (1 if state.latent_size else 2) * state.head_size

    def _store(self, cache: Array, pages: Array, offsets: Array, parts: Sequence[Array]) -> Array:
        return cache.at[pages, offsets].set(jnp.concatenate(parts, axis=-1))

    def _read(
        self, cache: Array, pages: Int[Array, "tiles pages"], state: PagedState
    ) -> tuple[Float[Array, "tiles kv_heads size keys"], Float[Array, "tiles kv_heads keys size"]]:
        both = from_stored(cache[pages]).reshape(pages.shape[0], -1, *cache.shape[2:])
        keys = both[..., : state.head_size]
        values = (
            both[..., : state.latent_size] if state.latent_size else both[..., state.head_size :]
        )
        return keys.transpose(0, 2, 3, 1), values.swapaxes(1, 2)

    def _decode_tiles(self, batch: AttentionMetadata) -> Tiles:
        token_count = batch.positions.shape[0]
        max_rows = min(token_count, batch.slots.shape[0])
        group = min(self.decode_rows, max_rows)
        rows = jnp.arange(-(-max_rows // group) * group).reshape(-1, group)
        real = rows < batch.decode_count
        return Tiles(
            groups=-(-batch.decode_count // group),
            slots=batch.slots[rows],
            tokens=jnp.where(real, rows, token_count)[..., None],
            positions=jnp.where(real, batch.positions[rows], -1)[..., None],
        )

    def _attend_tiles(
        self, out: Array, queries: Array, tiles: Tiles, attend: Callable[..., Array]
    ) -> Array:
        def attend_group(group: Array, out: Array) -> Array:
            tokens = tiles.tokens[group]
            result = attend(queries[tokens], tiles.positions[group], tiles.slots[group])
            return out.at[tokens].set(result, mode="drop")

        return lax.fori_loop(0, tiles.groups, attend_group, out)

    def _attend_group(
        self,
        cache: Array,
        page_table: Int[Array, "slots pages"],
        block: int,
        state: PagedState,
        sinks: Float[Array, "heads"] | None,
        queries: Float[Array, "tiles queries heads size"],
        positions: Int[Array, "tiles queries"],
        slots: Int[Array, "tiles"],
    ) -> Float[Array, "tiles queries heads value_size"]:
        tiles, query_count, heads, size = queries.shape
        kv_heads, window, dtype = state.kv_heads, state.window, queries.dtype
        block_pages = max(1, block // self.page_size)
        block = block_pages * self.page_size
        # Query heads that share a KV head fold into the query axis: [tiles, kv_heads, q, size].
        grouped = queries.reshape(tiles, query_count, kv_heads, -1, size).swapaxes(1, 2)
        q = grouped.reshape(tiles, kv_heads, -1, size)
        q_positions = jnp.repeat(positions, heads // kv_heads, axis=1)[:, None, :, None]
        last = positions.max(axis=1)[:, None]
        # Each tile starts at the block that its first query's window reaches.
        first = window_start(positions[:, :1], window)
        skipped = first // block
        precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

        def einsum(spec: str, a: Array, b: Array) -> Array:
            return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

        def add_block(
            index: Array, carry: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            row_max, row_sum, acc = carry
            columns = (skipped + index) * block_pages + jnp.arange(block_pages)
            in_context = (columns >= first // self.page_size) & (columns * self.page_size <= last)
            pages = jnp.where(in_context, page_table[slots[:, None], columns], RESERVED_PAGE)
            k, v = (each.astype(dtype) for each in self._read(cache, pages, state))
            key_positions = jnp.atleast_2d((skipped + index) * block + jnp.arange(block))
            # The cache may hold NaN outside the context, which a weight of 0 would not cancel.
            seen = (first <= key_positions) & (key_positions <= last)
            v = jnp.where(seen[:, None, :, None], v, 0)
            scores = einsum("thqd,thdk->thqk", q, k)
            visible = is_visible(q_positions, key_positions[:, None, None], window)
            scores = jnp.where(visible, soft_cap(scores, state.logit_softcap), -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
            return (
                new_max,
                row_sum * rescale + weights.sum(axis=-1, keepdims=True),
                acc * rescale + einsum("thqk,thkd->thqd", weights.astype(dtype), v),
            )

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        acc = jnp.zeros((*q.shape[:-1], state.value_size), jnp.float32)
        start, blocks = (
            (zeros + jnp.finfo(jnp.float32).min, zeros, acc),
            last // block - skipped + 1,
        )
        row_max, row_sum, acc = lax.fori_loop(0, blocks.max(), add_block, start)
        if sinks is not None:
            sinks = jnp.tile(sinks.reshape(kv_heads, -1, 1), (1, query_count, 1))
        out = (acc / (row_sum + sink_weight(sinks, row_max))).reshape(*grouped.shape[:-1], -1)
        return out.swapaxes(1, 2).reshape(tiles, query_count, heads, -1)


def _cut_rows(
    batch: AttentionMetadata, begin: Array | int, end: Array, size: int, group: int
) -> Tiles:
    """Cut the rows from `begin` to `end` into tiles of `size` queries, in groups of `group`."""
    token_count, rows = len(batch.positions), jnp.arange(len(batch.slots))
    size, group = min(size, token_count), min(group, -(-token_count // 2))
    selected = (rows >= begin) & (rows < end)
    tiles_in_row = jnp.where(selected, -(-jnp.diff(batch.query_starts) // size), 0)
    most_tiles = token_count // size + min(len(rows), token_count)
    row, nth, filled = assign_tiles(tiles_in_row, round_up(most_tiles, group))
    tokens = (batch.query_starts[row] + nth * size)[:, None] + jnp.arange(size)
    real = filled[:, None] & (tokens < batch.query_starts[row + 1][:, None])
    return Tiles(
        groups=-(-tiles_in_row.sum() // group),
        slots=batch.slots[row].reshape(-1, group),
        tokens=jnp.where(real, tokens, token_count).reshape(-1, group, size),
        positions=jnp.where(real, batch.positions[tokens], -1).reshape(-1, group, size),
    )
