"""A paged attention kernel for CUDA GPUs, in Pallas on Triton.

A thread block takes one tile (a run of one row's tokens, with all the heads that share a KV head)
and one split of its context. It reads keys and values straight from their pages, and leaves a
partial result; XLA then merges the splits. Decode rows and prefill chunks are two launches of the
one kernel, with different tiles.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from .interface import Ragged
from .interleaved import pad_heads, write
from .rules import sees, soft_cap

SMALLEST_PRODUCT = 16  # Triton's least size along any side of a product
KEY_BLOCK_BYTES = 2**14  # keys and values, twice buffered, fit the shared memory of any Ampere
LOWEST = float(jnp.finfo(jnp.float32).min)


class Tiles(NamedTuple):
    table: Int[Array, "tiles 4"]  # slot, first token, tokens (0 in padding), first position
    tile_of: Int[Array, "tokens"]
    offset_of: Int[Array, "tokens"]


@dataclass(frozen=True)
class GpuAttention:
    page_size: int
    interpret: bool = False
    prefill_rows: int = 64  # tokens times the heads that share a KV head
    wanted_blocks: int = 1024  # contexts are split until there are about this many
    most_splits: int = 32

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        size = max(SMALLEST_PRODUCT, pl.next_power_of_2(head_size))
        return jax.ShapeDtypeStruct((pages, self.page_size, 2 * kv_heads, size), dtype)

    def plan(self, batch: Ragged) -> Ragged:
        return batch  # tiles depend on the heads; XLA computes them once for a program's layers

    def attend(
        self,
        queries: Float[Array, "tokens heads size"],
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"],
        cache: Array,
        plan: Ragged,
        window: int | None,
        cap: float | None,
    ) -> tuple[Float[Array, "tokens heads size"], Array]:
        cache = write(cache, keys, values, plan)
        tokens, heads, size = queries.shape
        kv_heads, rows = keys.shape[1], min(tokens, len(plan.slots))
        run = functools.partial(
            self._launch, pad_heads(queries, heads, cache.shape[3]), cache, plan, window, cap
        )
        # Few of a large step's rows may be decoding, so those are always split a little.
        splits = min(self.most_splits, max(2, self.wanted_blocks // (rows * kv_heads)))
        decoded = run(_cut_tiles(plan, 0, plan.decode_count, 1, rows), 1, splits)
        span = max(1, self.prefill_rows // (heads // kv_heads))
        # Each row may end in a part-filled tile, and every tile has room for all its splits.
        most = min(tokens, pl.cdiv(tokens, span) + rows)
        splits = min(self.most_splits, max(1, self.wanted_blocks // (most * kv_heads)))
        tiles = _cut_tiles(plan, plan.decode_count, plan.row_count, span, most)
        index = jnp.arange(tokens)[:, None, None]
        prefilled = jnp.where(index < plan.query_starts[-1], run(tiles, span, splits), 0)
        out = jnp.where(index < plan.decode_count, decoded, prefilled)
        return out[..., :size].astype(queries.dtype), cache

    def _launch(
        self,
        queries: Float[Array, "tokens heads size"],
        cache: Array,
        batch: Ragged,
        window: int | None,
        cap: float | None,
        tiles: Tiles,
        span: int,
        splits: int,
    ) -> Float[Array, "tokens heads size"]:
        """Tokens outside the tiles get anything."""
        (_, heads, size), kv_heads = queries.shape, cache.shape[2] // 2
        group = heads // kv_heads
        rows = max(SMALLEST_PRODUCT, pl.next_power_of_2(span * group))
        key_block = min(64, max(SMALLEST_PRODUCT, KEY_BLOCK_BYTES // (size * cache.dtype.itemsize)))
        grid = (len(tiles.table), kv_heads, splits)
        weighted, log_totals = pl.pallas_call(
            functools.partial(
                _kernel,
                group=group,
                page_size=self.page_size,
                block=key_block,
                window=window,
                cap=cap,
            ),
            grid=grid,
            out_shape=[
                jax.ShapeDtypeStruct((*grid, rows, size), jnp.float32),
                jax.ShapeDtypeStruct((*grid, rows), jnp.float32),
            ],
            out_specs=[
                pl.BlockSpec((None, None, None, rows, size), lambda t, h, s: (t, h, s, 0, 0)),
                pl.BlockSpec((None, None, None, rows), lambda t, h, s: (t, h, s, 0)),
            ],
            compiler_params=triton.CompilerParams(num_warps=4 if size <= 128 else 8, num_stages=2),
            interpret=self.interpret,
            name="paged_attention",
        )(tiles.table, batch.page_table, queries.reshape(-1, size), cache.reshape(-1, size))

        # [tokens, group, kv_heads, splits, ...]
        at = tiles.tile_of[:, None], ..., tiles.offset_of[:, None] * group + jnp.arange(group)
        shares = jax.nn.softmax(log_totals[at], axis=-1)
        merged = (weighted[*at, :] * shares[..., None]).sum(axis=3)
        return merged.swapaxes(1, 2).reshape(queries.shape)


def _cut_tiles(batch: Ragged, first_row: Any, end_row: Array, span: int, most: int) -> Tiles:
    """Cut these rows into tiles of up to `span` tokens."""
    starts, rows = batch.query_starts, jnp.arange(len(batch.slots))
    counts = jnp.where((rows >= first_row) & (rows < end_row), pl.cdiv(jnp.diff(starts), span), 0)
    ends = jnp.cumsum(counts)

    def row_holding(index: Array, ends: Array) -> Array:
        return jnp.minimum((ends <= index[:, None]).sum(axis=1), len(rows) - 1)

    tile = jnp.arange(most)
    row = row_holding(tile, ends)
    first = starts[row] + (tile - (ends - counts)[row]) * span
    size = jnp.where(tile < ends[-1], jnp.minimum(starts[row + 1] - first, span), 0)
    table = jnp.stack([batch.slots[row], first, size, batch.positions[first]], axis=1)

    token = jnp.arange(len(batch.positions))
    row = row_holding(token, starts[1:])
    nth, offset = jnp.divmod(token - starts[row], span)
    return Tiles(table, (ends - counts)[row] + nth, offset)


def _kernel(
    tiles: Any,
    page_table: Any,
    queries: Any,  # [tokens x heads, size]
    cache: Any,  # [pages x page size x 2 x KV heads, size]
    weighted_out: Any,  # [rows, size]
    log_total_out: Any,  # [rows]
    *,
    group: int,
    page_size: int,
    block: int,
    window: int | None,
    cap: float | None,
) -> None:
    tile, kv_head, split = (pl.program_id(axis) for axis in range(3))
    kv_heads, splits = pl.num_programs(1), pl.num_programs(2)
    slot, first_token, count, first_position = (tiles[tile, column] for column in range(4))
    precision = lax.Precision.HIGHEST if cache.dtype == jnp.float32 else None

    def product(a: Array, b: Array) -> Array:
        return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(count > 0)
    def _() -> None:
        # Surplus rows and keys repeat the last real one, so nothing outside the context is read.
        row = jnp.arange(weighted_out.shape[0])
        offset = jnp.minimum(lax.div(row, group), count - 1)
        q = queries[((first_token + offset) * kv_heads + kv_head) * group + lax.rem(row, group), :]
        q_positions, last = (first_position + offset)[:, None], first_position + count - 1

        def add_block(index: Array, carry: tuple[Array, Array, Array]) -> Any:
            peak, total, weighted = carry
            positions = index * block + jnp.arange(block)
            read = jnp.minimum(positions, last)
            tokens = page_table[slot, lax.div(read, page_size)] * page_size
            lines = ((tokens + lax.rem(read, page_size)) * kv_heads + kv_head) * 2
            scores = soft_cap(product(q, cache[lines, :].T), cap)
            scores = jnp.where(sees(q_positions, positions[None, :], window), scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
            added = product(weights.astype(cache.dtype), cache[lines + 1, :])
            return new_peak, total * decay + weights.sum(axis=1), weighted * decay[:, None] + added

        begin = 0 if window is None else lax.div(jnp.maximum(first_position - window + 1, 0), block)
        end = lax.div(last, block) + 1
        share = lax.div(end - begin + splits - 1, splits)
        begin += split * share
        zeros = jnp.zeros(row.shape, jnp.float32)
        peak, total, weighted = lax.fori_loop(
            begin,
            jnp.minimum(begin + share, end),
            add_block,
            (zeros + LOWEST, zeros, jnp.zeros(weighted_out.shape, jnp.float32)),
        )
        # A split that a query sees nothing of has a total of 0, and so no share in the merge.
        weighted_out[...] = weighted / jnp.where(total == 0, 1, total)[:, None]
        log_total_out[...] = peak + jnp.log(total)
