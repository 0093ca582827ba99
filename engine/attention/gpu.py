"""Paged attention for CUDA GPUs: sizes and launches the kernels of kernels/gpu/attention.py.

Decode rows and prefill chunks are two launches of one kernel, with narrow and wide tiles. A step
of few tokens uses only the narrow launch. Long contexts are split over thread blocks (see
gpu_split_kv.py), and a last launch merges their partial results. The kernels are imported when
they are first traced, so that a cache can be sized where Triton is not installed.

With speculation the narrow tile is taller, so that a token and its drafts read their keys once,
and the narrow launch takes every row that fits in one such tile.

The cache is [pages, page size, 2 x KV heads, size], where each head's key is followed by its value.
A latent cache has the keys alone.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from ..architecture.state import PagedState
from ..kernels.tiling import MIN_DOT_SIZE, next_power_of_2
from .backend import AttentionMetadata
from .gpu_split_kv import LaunchBounds, plan_splits
from .storage import FP8, bits_dtype, pad_columns, scatter, to_stored

USUAL_HEAD_BYTES = 256  # tiles shrink for larger heads, to stay within shared memory
LARGEST_USUAL_HEAD = 256  # the merge takes fewer of any larger heads, to stay within registers


class Tiling(NamedTuple):
    rows: int  # query rows in a tile: tokens times the query heads that share a KV head
    keys: int  # keys that one loop iteration reads
    warps: int
    stages: int
    blocks: int  # contexts are split until there are about this many thread blocks


NARROW = Tiling(rows=16, keys=64, warps=4, stages=3, blocks=1024)
WIDE = Tiling(rows=128, keys=64, warps=8, stages=3, blocks=256)


class Launch(NamedTuple):
    tiling: Tiling
    bounds: LaunchBounds


class Plan(NamedTuple):
    batch: AttentionMetadata
    items: list[Int[Array, "fields items"]]  # the stacked `WorkItems` of each launch
    partial_index: Int[Array, "fields tokens"]  # a stacked `PartialIndex`


class Columns(NamedTuple):
    """The widths of a head in the cache. Triton's tiles are powers of two, so each is padded."""

    size: int  # of a value, and of a key unless it is latent
    rest: int  # of a latent key beyond its value, or else 0

    @classmethod
    def of(cls, state: PagedState) -> "Columns":
        sizes = state.value_size, state.head_size - state.value_size
        return cls(*(size and max(MIN_DOT_SIZE, next_power_of_2(size)) for size in sizes))

    def pad(self, x: Array, state: PagedState) -> Array:
        """Pad queries, keys or values."""
        if not self.rest:
            return pad_columns(x, self.size)
        parts = jnp.split(x, [state.value_size], axis=-1)
        return jnp.concatenate(list(map(pad_columns, parts, self)), axis=-1)


@dataclass(frozen=True)
class GpuAttention:
    name: ClassVar[str] = "gpu"
    page_size: int
    interpret: bool = False
    narrow: Tiling = NARROW
    wide: Tiling = WIDE
    few_tokens: int = 64  # a step of up to this many tokens uses only the narrow launch
    draft_rows: int = 32  # the query rows of a narrow tile, with speculation
    # Every row then takes the narrow launch, in those taller tiles, and no context is split.
    batch_invariant: bool = False

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        slabs = state.kv_heads * (1 if state.latent_size else 2)
        stored = bits_dtype(dtype) if dtype == FP8 else dtype  # a card before Ada has no FP8
        return jax.ShapeDtypeStruct((pages, self.page_size, slabs, sum(Columns.of(state))), stored)

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> Plan:
        launches, row = self._launches(batch, state, dtype), jnp.arange(len(batch.slots))
        real, short = row < batch.row_count, row < batch.decode_count
        if batch.draft_count is not None:
            short = real & (jnp.diff(batch.query_starts) <= launches[0].bounds.span)
        selected = [real] if len(launches) == 1 else [short, real & ~short]
        planned = [
            plan_splits(batch, rows, launch.bounds, launch.tiling.keys, state.window)
            for rows, launch in zip(selected, launches, strict=True)
        ]
        partial_index = functools.reduce(jnp.add, [jnp.stack(index) for _, index in planned])
        return Plan(batch, [jnp.stack(items) for items, _ in planned], partial_index)

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: Plan,
        state: PagedState,
    ) -> tuple[Array, Plan]:
        parts = jnp.stack(to_stored(keys, values, state, cache.dtype), axis=2)
        new = Columns.of(state).pad(parts.reshape(len(keys), -1, state.head_size), state)
        return scatter(cache, new, plan.batch), plan

    def attend(
        self,
        cache: Array,
        queries: Float[Array, "tokens heads size"],
        sinks: Float[Array, "heads"] | None,
        plan: Plan,
        state: PagedState,
    ) -> Float[Array, "tokens heads value_size"]:
        from ..kernels.gpu.attention import paged_attention
        from ..kernels.gpu.launch import has_fp8, launch

        launches, columns = self._launches(plan.batch, state, queries.dtype), Columns.of(state)
        partial_rows = launches[-1].bounds.end_partial(len(queries))
        shapes = (partial_rows, state.heads, columns.size), (partial_rows, state.heads)
        queries, table = columns.pad(queries, state), plan.batch.page_table
        group = self._tile_heads(state, queries.dtype)
        # Decoding FP8 from its bits takes registers, so fewer keys are read at a time.
        decodes_bits = cache.dtype.itemsize == 1 and not has_fp8()
        partials = ()  # a second launch writes into the first one's buffers, after its results
        for (tiling, bounds), items in zip(launches, plan.items, strict=True):
            partials = launch(
                paged_attention,
                [items, table, queries, cache, *(partials or (None, None))],
                [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
                grid=items.shape[1] * (state.heads // group),
                warps=tiling.warps,
                stages=tiling.stages,
                interpret=self.interpret,
                in_place=len(partials),
                rows=max(MIN_DOT_SIZE, next_power_of_2(bounds.span * group)),
                kv_heads=state.kv_heads,
                groups=state.heads // group,
                group=group,
                size=columns.size,
                rest=columns.rest,
                page_size=self.page_size,
                table_width=table.shape[1],
                block=max(MIN_DOT_SIZE, tiling.keys // 2) if decodes_bits else tiling.keys,
                window=state.window,
                logit_softcap=state.logit_softcap,
                has_fp8=has_fp8(),
            )
        merged = self._merge(plan.partial_index, partials, sinks, queries.dtype)
        return merged[..., : state.value_size]

    def _tile_heads(self, state: PagedState, dtype: DTypeLike) -> int:
        """The query heads in a tile: all that share a KV head, or else an even share that fits."""
        group, most = state.heads // state.kv_heads, _shrunk(self.wide, state, dtype).rows
        return max(heads for heads in range(1, most + 1) if group % heads == 0)

    def _launches(
        self, batch: AttentionMetadata, state: PagedState, dtype: DTypeLike
    ) -> list[Launch]:
        tokens, rows = len(batch.positions), len(batch.slots)
        group, drafts = self._tile_heads(state, dtype), batch.draft_count is not None
        narrow = (
            self.narrow._replace(rows=self.draft_rows)
            if drafts or self.batch_invariant
            else self.narrow
        )

        def sized(tiling: Tiling, prefills: bool, first_partial: int) -> Launch:
            tiling = _shrunk(tiling, state, dtype)
            if tiling.rows < group == _shrunk(self.wide, state, dtype).rows:
                tiling = tiling._replace(warps=self.wide.warps)  # one token fills a wide tile
            span = max(1, tiling.rows // group) if prefills or drafts else 1
            # Each row may end in a partly filled tile.
            tiles = rows + tokens // span if prefills else rows
            spare_items = (
                0 if self.batch_invariant else max(1, tiling.blocks * group // state.heads)
            )
            return Launch(
                tiling, LaunchBounds(span, min(tokens, tiles), spare_items, first_partial)
            )

        if tokens <= self.few_tokens or self.batch_invariant:
            return [sized(narrow, prefills=True, first_partial=0)]
        decodes = sized(narrow, prefills=False, first_partial=0)
        return [
            decodes,
            sized(self.wide, prefills=True, first_partial=decodes.bounds.end_partial(tokens)),
        ]

    def _merge(
        self, partial_index: Array, partials: Sequence[Array], sinks: Array | None, dtype: DTypeLike
    ) -> Float[Array, "tokens heads size"]:
        from ..kernels.gpu.attention import merge_splits
        from ..kernels.gpu.launch import launch

        tokens, (_, heads, size) = partial_index.shape[1], partials[0].shape
        pairs, unroll = (4, 8) if tokens <= 256 else (16, 2)  # small steps have more splits
        pairs = math.gcd(pairs // max(1, size // LARGEST_USUAL_HEAD), tokens * heads)
        return launch(
            merge_splits,
            [partial_index, *partials, sinks],
            [jax.ShapeDtypeStruct((tokens, heads, size), dtype)],
            grid=tokens * heads // pairs,
            warps=4,
            stages=1,
            interpret=self.interpret,
            heads=heads,
            size=size,
            pairs=pairs,
            unroll=unroll,
        )[0]


def _shrunk(tiling: Tiling, state: PagedState, dtype: DTypeLike) -> Tiling:
    """Fit a tiling to large heads."""
    shrink = max(1, Columns.of(state).size * jnp.dtype(dtype).itemsize // USUAL_HEAD_BYTES)
    rows, keys = (max(MIN_DOT_SIZE, size // shrink) for size in (tiling.rows, tiling.keys))
    return tiling._replace(rows=rows, keys=keys)
