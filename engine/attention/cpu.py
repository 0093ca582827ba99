"""The attention backend that calls the native CPU kernel in kernels/cpu/attention.h."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float
from ..kernels.cpu.attention import attend
from ..kernels.cpu.call import LANES
from .backend import AttentionMetadata, Heads, Windows


@dataclass(frozen=True)
class NativeAttention:
    name: ClassVar[str] = "cpu"
    page_size: int

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        # The cache holds raw bits as unsigned integers, so that XLA never converts it.
        # The head size is padded to whole SIMD vectors.
        bits = jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")
        width = head_size + -head_size % LANES
        return jax.ShapeDtypeStruct((pages, kv_heads, 2, self.page_size, width), bits)

    def plan(self, batch: AttentionMetadata, heads: Heads, windows: Windows) -> AttentionMetadata:
        return batch

    def attend(
        self,
        queries: Float[Array, "tokens heads size"],
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"],
        cache: Array,
        plan: AttentionMetadata,
        window: int | None,
        logit_softcap: float | None,
    ) -> tuple[Float[Array, "tokens heads size"], Array]:
        q, k, v = (each.astype(jnp.float32) for each in (queries, keys, values))
        return attend((q, k, v), cache, plan, window, logit_softcap)
