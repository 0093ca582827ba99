"""Paged attention for TPUs: JAX's kernel where it can serve a layer, and else our own.

Each kernel has its own cache layout, and its own kernel to write it.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Bool, Float
from ..architecture.state import PagedState
from ..kernels.masking import window_start
from ..kernels.tpu import jax_attention
from ..kernels.tpu.attention import (
    HeadColumns,
    Segments,
    block_tokens,
    find_segments,
    paged_attention,
)
from ..kernels.tpu.cache_write import Runs, find_runs, write_runs
from ..kernels.tpu.jax_attention import Rows
from ..kernels.tpu.tile_write import TileRuns, find_tile_runs, write_tiles
from .backend import AttentionMetadata
from .storage import FP8, pad_columns, scatter, to_stored

# With speculation, our kernel has a path for rows of up to this many tokens. JAX's kernel needs
# none, since it attends a whole block of queries for a decode too.
DRAFT_TOKENS = 8


class Plan(NamedTuple):
    """It serves either kernel, since it is made without the cache's dtype."""

    batch: AttentionMetadata
    rows: Rows
    runs: Runs
    tile_runs: TileRuns
    segments: Segments
    nonfinite: Bool[Array, "tokens"] | None = None  # known to the layer that wrote the tokens


@dataclass(frozen=True)
class TpuAttention:
    """Start-up turns off any of the options that fails on the chip."""

    name: ClassVar[str] = "tpu"
    page_size: int
    write_kernel: bool = True  # or else XLA's scatter writes the cache
    tuned_blocks: bool = True  # or else JAX's kernel has small ones
    expert_tiling: bool = True  # or else XLA chooses the tiles of the experts' product
    quantized_kernel: bool = True  # or else XLA multiplies by quantized matrices
    # Our kernel then serves every layer, with one size of block and keys at fixed positions.
    batch_invariant: bool = False

    def needs_own_kernel(self, state: PagedState, cache_dtype: DTypeLike) -> bool:
        """JAX's kernel has no sinks, always reads a value, and would pad one head of FP8 to two."""
        lacks = state.sinks or state.latent_size is not None or cache_dtype == FP8
        return lacks or self.batch_invariant

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        if self.needs_own_kernel(state, dtype):
            token = (state.kv_heads * HeadColumns.of(state).width,)
        else:
            token = jax_attention.token_shape(state)
        return jax.ShapeDtypeStruct((pages, self.page_size, *token), dtype)

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> Plan:
        tokens, rows = len(batch.positions), self._rows(batch, state.window)
        writes = batch.positions, batch.write_pages, batch.query_starts, self.page_size
        block = block_tokens(state, tokens, dtype, self.batch_invariant)
        segments = find_segments(rows.query_starts, rows.lengths, tokens, block)
        return Plan(batch, rows, find_runs(*writes), find_tile_runs(*writes), segments)

    def _rows(self, batch: AttentionMetadata, window: int | None) -> Rows:
        # Every layer copies these to scalar memory, so there are no more rows than there can be.
        tokens = len(batch.positions)
        table = batch.page_table[batch.slots[:tokens]]
        # A kernel always starts a DMA for row 0, but waits for it only if that row exists. So an
        # all-padding batch is given one row: its first token, which is in the reserved page.
        lengths = batch.context_lengths[:tokens].at[0].max(1)
        starts = batch.query_starts[: tokens + 1].at[1:].max(1)
        # JAX's kernel reads from a row's first page, so those before the window are dropped.
        if window is not None and not self.batch_invariant:
            dropped = window_start(lengths - jnp.diff(starts), window) // self.page_size
            width = min(pl.cdiv(window + tokens - 2, self.page_size) + 1, table.shape[1])
            columns = jnp.asarray(dropped)[:, None] + jnp.arange(width)
            table = jnp.take_along_axis(table, columns, axis=1, mode="clip")
            lengths -= dropped * self.page_size
        return Rows(jnp.maximum(batch.row_count, 1)[None], starts, lengths, table)

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: Plan,
        state: PagedState,
    ) -> tuple[Array, Plan]:
        parts = to_stored(keys, values, state, cache.dtype)
        if self.needs_own_kernel(state, cache.dtype):
            columns = HeadColumns.of(state)
            if values is not None:
                parts[0] = pad_columns(parts[0], columns.value_start)
            new = pad_columns(jnp.concatenate(parts, axis=-1), columns.width).reshape(len(keys), -1)
            if self.write_kernel:
                return write_tiles(cache, new, plan.tile_runs), plan
        else:
            new = jax_attention.to_slabs(parts, state)
            plan = plan._replace(nonfinite=jax_attention.is_nonfinite(new))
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
        if self.needs_own_kernel(state, cache.dtype):
            short = (1,) if plan.batch.draft_count is None else (1, DRAFT_TOKENS)
            segments, pages = plan.segments, plan.rows.pages
            out = paged_attention(
                cache, queries, sinks, segments, pages, state, short, self.batch_invariant
            )
        else:
            nonfinite = plan.nonfinite
            if nonfinite is None:  # another layer wrote this step's tokens, so read them back
                nonfinite = jax_attention.is_nonfinite(cache[plan.runs.pages, plan.runs.offsets])
            out = jax_attention.attend(
                cache, queries, plan.rows, nonfinite, state, self.tuned_blocks
            )
        real = jnp.arange(len(queries)) < plan.runs.token_count  # padding is left uninitialised
        return jnp.where(real[:, None, None], out, 0)
