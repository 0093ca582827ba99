"""JAX's ragged paged attention kernel for TPUs, with the padding and the guards that it needs.

The kernel knows no positions. It aligns a row's last query with its last key, so a row may lose
pages at its start, or tokens at its end, and the others still attend as they should.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Bool, Float, Int
from ..kernels.masking import window_start
from ..kernels.tpu import LANES
from ..kernels.tpu.attention_blocks import fit_to_window, small_blocks, tuned_blocks
from ..kernels.tpu.cache_write import Runs, find_runs, write_runs
from ..state import PagedState
from .backend import AttentionMetadata
from .storage import interleave, scatter, to_stored

# A key or a value beyond this counts as infinite, since a sum of its products could overflow.
MAX_MAGNITUDE = 2.0**60


class Context(NamedTuple):
    """The keys that the kernel reads for each row."""

    lengths: Int[Array, "rows"]
    pages: Int[Array, "rows pages"]


class Plan(NamedTuple):
    batch: AttentionMetadata
    runs: Runs
    context: Context
    query_starts: Int[Array, "rows+1"]
    row_count: Int[Array, "1"]
    nonfinite: Bool[Array, "tokens"] | None = None  # known to the layer that wrote the tokens


@dataclass(frozen=True)
class TpuAttention:
    """Start-up turns off any of the three options that fails on the chip."""

    name: ClassVar[str] = "tpu"
    page_size: int
    write_kernel: bool = True  # or else XLA's scatter writes the cache
    tuned_blocks: bool = True  # or else small ones
    expert_tiling: bool = True  # or else XLA chooses the tiles of the experts' product

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        # The kernel takes 1, 2, 4 or a multiple of 8 KV heads.
        kv_heads = pl.cdiv(state.kv_heads, _heads_per_slab(state))
        kv_heads = pl.next_power_of_2(kv_heads) if kv_heads < 8 else pl.cdiv(kv_heads, 8) * 8
        size = pl.cdiv(state.head_size, LANES) * LANES
        return jax.ShapeDtypeStruct((pages, self.page_size, 2 * kv_heads, size), dtype)

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> Plan:
        # Every layer copies the plan to scalar memory, so it has no more rows than there can be.
        tokens = len(batch.positions)
        table = batch.page_table[batch.slots[:tokens]]
        # The kernel always starts a DMA for row 0, but waits for it only if that row exists. So
        # an all-padding batch is given one row: its first token, which is in the reserved page.
        lengths = batch.context_lengths[:tokens].at[0].max(1)
        starts = batch.query_starts[: tokens + 1].at[1:].max(1)

        def context(window: int | None) -> Context:
            """The kernel reads a row from its first page, so drop those before the window."""
            if window is None:
                return Context(lengths, table)
            dropped = window_start(lengths - jnp.diff(starts), window) // self.page_size
            width = min(pl.cdiv(window + tokens - 2, self.page_size) + 1, table.shape[1])
            columns = jnp.asarray(dropped)[:, None] + jnp.arange(width)
            pages = jnp.take_along_axis(table, columns, axis=1, mode="clip")
            return Context(lengths - dropped * self.page_size, pages)

        return Plan(
            batch,
            find_runs(batch.positions, batch.write_pages, batch.query_starts, self.page_size),
            context(state.window),
            starts,
            row_count=jnp.maximum(batch.row_count, 1)[None],
        )

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: Plan,
        state: PagedState,
    ) -> tuple[Array, Plan]:
        parts, (_, _, slabs, size) = to_stored(keys, values, state, cache.dtype), cache.shape
        plan = plan._replace(nonfinite=_is_nonfinite(jnp.concatenate(parts, axis=1)))
        packed = _heads_per_slab(state)
        parts = [_pad_heads(part, slabs // 2 * packed, size // packed) for part in parts]
        new = interleave([part.reshape(len(keys), -1, size) for part in parts], size)
        if self.write_kernel:
            return write_runs(cache, new, plan.runs), plan
        return scatter(cache, new, plan.batch), plan

    def attend(
        self,
        cache: Array,
        queries: Float[Array, "tokens heads size"],
        sinks: Float[Array, "heads"] | None,
        plan: Plan,
        state: PagedState,
    ) -> Float[Array, "tokens heads value_size"]:
        tokens, heads, size = queries.shape
        _, _, slabs, padded_size = cache.shape
        packed, group = _heads_per_slab(state), heads // state.kv_heads
        queries = _pad_heads(queries, group * packed * slabs // 2, padded_size // packed)
        # A query is zero in the half of a slab that is another head's.
        in_first_half = (jnp.arange(queries.shape[1]) // group % 2 == 0)[:, None]
        if packed > 1:
            halves = jnp.where(in_first_half, queries, 0), jnp.where(in_first_half, 0, queries)
            queries = jnp.concatenate(halves, axis=-1)
        context, window, nonfinite = plan.context, state.window, plan.nonfinite
        if nonfinite is None:
            nonfinite = _is_nonfinite(cache[plan.runs.pages, plan.runs.offsets])
        choose_blocks = tuned_blocks if self.tuned_blocks else small_blocks
        blocks = choose_blocks(queries, cache, context.pages.shape[1])
        blocks = blocks if window is None else fit_to_window(blocks, window, self.page_size)
        cut, spoiled = _cut_at_nonfinite(nonfinite, plan.query_starts)
        out = ragged_paged_attention(
            queries,
            cache,
            context.lengths - cut,
            context.pages,
            plan.query_starts.at[1:].subtract(cut),
            plan.row_count,
            sliding_window=window,
            soft_cap=state.logit_softcap,
            num_kv_pages_per_block=blocks.pages,
            num_queries_per_block=blocks.queries,
            vmem_limit_bytes=blocks.vmem_limit_bytes,
        )
        if packed > 1:
            out = jnp.where(in_first_half, *jnp.split(out, 2, axis=-1))
        out = jnp.where(spoiled[:, None, None], jnp.nan, out[:, :heads, :size])
        real = jnp.arange(tokens) < plan.runs.token_count  # padding is left uninitialised
        return jnp.where(real[:, None, None], out, 0)


def _heads_per_slab(state: PagedState) -> int:
    """Two small heads lie side by side in the lanes, or padding would double the cache."""
    return 2 if 2 * state.head_size <= LANES and state.kv_heads > 1 else 1


def _pad_heads(x: Float[Array, "tokens heads size"], heads: int, size: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, heads - x.shape[1]), (0, size - x.shape[2])))


def _is_nonfinite(stored: Float[Array, "tokens slabs size"]) -> Bool[Array, "tokens"]:
    return ~(jnp.abs(stored) < MAX_MAGNITUDE).all(axis=(1, 2))


def _cut_at_nonfinite(
    nonfinite: Bool[Array, "tokens"], query_starts: Int[Array, "rows+1"]
) -> tuple[Int[Array, "rows"], Bool[Array, "tokens"]]:
    """Return how many tokens to cut from each row's end, and the tokens whose output is NaN.

    The kernel adds its causal mask to the scores, so a NaN key would reach the earlier tokens of
    its chunk, whose pages other requests may share. It does ignore keys beyond a row's length. So
    a row ends before its first such token. What is cut off falls to the next row, as leading
    queries whose results are discarded. A row that starts with such a token has nothing to protect,
    and stays whole, since the kernel takes no empty row.
    """
    token, starts, ends = (
        jnp.arange(len(nonfinite)),
        query_starts[:-1, None],
        query_starts[1:, None],
    )
    first = jnp.where(nonfinite & (starts <= token) & (token < ends), token, ends)
    first = first.min(axis=1, keepdims=True)
    spoiled = ((first <= token) & (token < ends)).any(axis=0)
    return jnp.where(first > starts, ends - first, 0)[:, 0], spoiled
