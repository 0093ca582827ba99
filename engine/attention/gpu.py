"""Paged attention for CUDA GPUs: sizes and launches the kernels of kernels/gpu/attention.py.

Decode rows and prefill chunks are two launches of one kernel, with narrow and wide tiles. A step
of few tokens uses only the narrow launch. Long contexts are split over thread blocks (see
gpu_split_kv.py), and a last launch merges their partial results.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from ..kernels.gpu.attention import attend_item, merge_splits
from ..kernels.tiling import MIN_DOT_SIZE
from .backend import AttentionMetadata, Heads, Windows
from .gpu_split_kv import LaunchBounds, plan_splits
from .interleaved import pad_heads, write

USUAL_HEAD_BYTES = 256  # tiles shrink for larger heads, to stay within shared memory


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


class Work(NamedTuple):
    items: list[Int[Array, "fields items"]]  # the stacked `WorkItems` of each launch
    partial_index: Int[Array, "fields tokens"]  # a stacked `PartialIndex`


class Plan(NamedTuple):
    batch: AttentionMetadata
    work: dict[int, Work]  # keyed by sliding window; 0 is full attention


@dataclass(frozen=True)
class GpuAttention:
    name: ClassVar[str] = "gpu"
    page_size: int
    interpret: bool = False
    narrow: Tiling = NARROW
    wide: Tiling = WIDE
    few_tokens: int = 64  # a step of up to this many tokens uses only the narrow launch

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        size = max(MIN_DOT_SIZE, pl.next_power_of_2(head_size))
        return jax.ShapeDtypeStruct((pages, self.page_size, 2 * kv_heads, size), dtype)

    def plan(self, batch: AttentionMetadata, heads: Heads, windows: Windows) -> Plan:
        launches, row = self._launches(batch, heads), jnp.arange(len(batch.slots))
        real, decodes = row < batch.row_count, row < batch.decode_count
        selected = [real] if len(launches) == 1 else [decodes, real & ~decodes]

        def work(window: int | None) -> Work:
            planned = [
                plan_splits(batch, rows, launch.bounds, launch.tiling.keys, window)
                for rows, launch in zip(selected, launches, strict=True)
            ]
            partial_index = functools.reduce(jnp.add, [jnp.stack(index) for _, index in planned])
            return Work([jnp.stack(items) for items, _ in planned], partial_index)

        return Plan(batch, {window or 0: work(window) for window in windows})

    def attend(
        self,
        queries: Float[Array, "tokens heads size"],
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"],
        cache: Array,
        plan: Plan,
        window: int | None,
        logit_softcap: float | None,
    ) -> tuple[Float[Array, "tokens heads size"], Array]:
        cache = write(cache, keys, values, plan.batch)
        (tokens, heads, head_size), kv_heads, size = queries.shape, keys.shape[1], cache.shape[3]
        launches = self._launches(plan.batch, Heads(heads, kv_heads, head_size, keys.dtype.name))
        partial_rows, group = launches[-1].bounds.end_partial(tokens) * heads, heads // kv_heads
        flat = pad_heads(queries, heads, size).reshape(-1, size), cache.reshape(-1, size)
        work = plan.work[window or 0]
        partials = ()  # a second launch writes into the first one's buffers, after its results
        for (tiling, bounds), items in zip(launches, work.items, strict=True):
            inputs = items, plan.batch.page_table, *flat
            partials = pl.pallas_call(
                functools.partial(
                    attend_item,
                    rows=max(MIN_DOT_SIZE, pl.next_power_of_2(bounds.span * group)),
                    kv_heads=kv_heads,
                    group=group,
                    page_size=self.page_size,
                    block=tiling.keys,
                    window=window,
                    logit_softcap=logit_softcap,
                ),
                grid=(items.shape[1] * kv_heads,),
                out_shape=[
                    jax.ShapeDtypeStruct(s, jnp.float32)
                    for s in ((partial_rows, size), (partial_rows,))
                ],
                input_output_aliases={len(inputs) + index: index for index in range(len(partials))},
                compiler_params=triton.CompilerParams(tiling.warps, tiling.stages),
                interpret=self.interpret,
                name="paged_attention",
            )(*inputs, *partials)
        out = self._merge(work.partial_index, partials, heads, queries.dtype)
        return out.reshape(tokens, heads, size)[..., :head_size], cache

    def _launches(self, batch: AttentionMetadata, heads: Heads) -> list[Launch]:
        tokens, rows = len(batch.positions), len(batch.slots)
        head_bytes = pl.next_power_of_2(heads.size) * jnp.dtype(heads.dtype).itemsize
        shrink = max(1, head_bytes // USUAL_HEAD_BYTES)

        def launch(tiling: Tiling, prefills: bool, first_partial: int) -> Launch:
            tile_rows, keys = (max(MIN_DOT_SIZE, size // shrink) for size in tiling[:2])
            span = max(1, tile_rows * heads.kv // heads.query) if prefills else 1
            # Each row may end in a partly filled tile.
            tiles = rows + tokens // span if prefills else rows
            bounds = LaunchBounds(
                span, min(tokens, tiles), max(1, tiling.blocks // heads.kv), first_partial
            )
            return Launch(tiling._replace(rows=tile_rows, keys=keys), bounds)

        if tokens <= self.few_tokens:
            return [launch(self.narrow, prefills=True, first_partial=0)]
        decodes = launch(self.narrow, prefills=False, first_partial=0)
        return [
            decodes,
            launch(self.wide, prefills=True, first_partial=decodes.bounds.end_partial(tokens)),
        ]

    def _merge(
        self, partial_index: Array, partials: Sequence[Array], heads: int, dtype: DTypeLike
    ) -> Float[Array, "tokens*heads size"]:
        tokens, size = partial_index.shape[1], partials[0].shape[1]
        pairs, unroll = (4, 8) if tokens <= 256 else (16, 2)  # small steps have more splits
        pairs = math.gcd(pairs, tokens * heads)
        return pl.pallas_call(
            functools.partial(merge_splits, heads=heads, unroll=unroll),
            grid=(tokens * heads // pairs,),
            out_shape=jax.ShapeDtypeStruct((tokens * heads, size), dtype),
            out_specs=pl.BlockSpec((pairs, size), lambda index: (index, 0)),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
            interpret=self.interpret,
            name="merge_splits",
        )(partial_index, *partials)
