"""JAX's ragged paged attention kernel for TPUs, with the padding that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from .backend import AttentionMetadata, Heads, Windows
from .interleaved import pad_heads, write

LANES = 128
KEY_BLOCK_BYTES = 2**21  # two blocks of keys must fit in VMEM, beside the queries
QUERY_BLOCK = 32


class Plan(NamedTuple):
    batch: AttentionMetadata
    context_lengths: Int[Array, "rows"]
    page_indices: Int[Array, "rows pages"]
    query_starts: Int[Array, "rows+1"]
    row_count: Int[Array, "1"]


@dataclass(frozen=True)
class TpuAttention:
    name: ClassVar[str] = "tpu"
    page_size: int
    kernel: Callable[..., Array] = ragged_paged_attention

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        # The kernel takes 1, 2, 4 or a multiple of 8 KV heads.
        kv_heads = pl.next_power_of_2(kv_heads) if kv_heads < 8 else pl.cdiv(kv_heads, 8) * 8
        size = pl.cdiv(head_size, LANES) * LANES
        return jax.ShapeDtypeStruct((pages, self.page_size, 2 * kv_heads, size), dtype)

    def plan(self, batch: AttentionMetadata, heads: Heads, windows: Windows) -> Plan:
        # The kernel always starts a DMA for row 0, but waits for it only if that row exists. So
        # an all-padding batch is given one row: its first token, which is in the reserved page.
        return Plan(
            batch,
            context_lengths=batch.context_lengths.at[0].max(1),
            page_indices=batch.page_table[batch.slots],
            query_starts=batch.query_starts.at[1:].max(1),
            row_count=jnp.maximum(batch.row_count, 1)[None],
        )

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
        tokens, heads, size = queries.shape
        _, _, slabs, padded_size = cache.shape
        key_block = min(1024, KEY_BLOCK_BYTES // (slabs * padded_size * cache.dtype.itemsize))
        out = self.kernel(
            pad_heads(queries, heads // keys.shape[1] * slabs // 2, padded_size),
            cache,
            plan.context_lengths,
            plan.page_indices,
            plan.query_starts,
            plan.row_count,
            sliding_window=window,
            soft_cap=logit_softcap,
            # Block sizes are explicit, since the kernel's default lookup queries the local device.
            num_kv_pages_per_block=min(
                max(1, key_block // self.page_size), plan.page_indices.shape[1]
            ),
            num_queries_per_block=min(QUERY_BLOCK, tokens),
        )
        real = jnp.arange(tokens) < plan.query_starts[-1]  # padding is left uninitialised
        return jnp.where(real[:, None, None], out[:, :heads, :size], 0), cache
