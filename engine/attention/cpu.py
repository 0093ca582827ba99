"""The attention backend that calls the native CPU kernels in kernels/cpu/csrc/attention.h."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float
from ..architecture.state import PagedState
from ..kernels.cpu import attention as kernels
from ..kernels.cpu.call import LANES
from .backend import AttentionMetadata
from .storage import bits_dtype


@dataclass(frozen=True)
class NativeAttention:
    name: ClassVar[str] = "cpu"
    page_size: int

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        width = state.head_size + -state.head_size % LANES  # whole SIMD vectors
        shape = pages, state.kv_heads, 1 if state.latent_size else 2, self.page_size, width
        return jax.ShapeDtypeStruct(shape, bits_dtype(dtype))

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> AttentionMetadata:
        return batch

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: AttentionMetadata,
        state: PagedState,
    ) -> tuple[Array, AttentionMetadata]:
        keys, values = jax.tree.map(lambda x: x.astype(jnp.float32), (keys, values))
        return kernels.write_cache(cache, keys, values, plan, state.value_size), plan

    def attend(
        self,
        cache: Array,
        queries: Float[Array, "tokens heads size"],
        sinks: Float[Array, "heads"] | None,
        plan: AttentionMetadata,
        state: PagedState,
    ) -> Float[Array, "tokens heads value_size"]:
        options = state.value_size, state.window, state.logit_softcap
        return kernels.attend(cache, queries.astype(jnp.float32), sinks, plan, *options)
