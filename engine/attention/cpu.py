"""The XLA backend with a cache laid out for a CPU, where gathering pages is most of the cost."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ...sampling.shapes import Array
from .xla import XlaAttention


@dataclass(frozen=True)
class CpuAttention(XlaAttention):
    """Each head of a page is one slab, with keys transposed, which is how the product wants them.

    The reshapes are free only in a flat memory: a TPU would copy the whole cache for each.
    """

    # Tiles small enough to stay in the processor's cache.
    decode_rows: int = 4
    decode_keys: int = 64
    prefill_queries: int = 64
    prefill_keys: int = 128

    def _page_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return 2, kv_heads, self.page_size, head_size

    def _store(
        self, cache: Array, pages: Array, offsets: Array, keys: Array, values: Array
    ) -> Array:
        as_keys = cache.reshape(*cache.shape[:3], -1, self.page_size)
        cache = as_keys.at[pages, 0, :, :, offsets].set(keys).reshape(cache.shape)
        return cache.at[pages, 1, :, offsets].set(values)

    def _read(self, cache: Array, pages: Array, dtype: DTypeLike) -> tuple[Array, Array]:
        tiles, kv_heads, size = pages.shape[0], cache.shape[2], cache.shape[4]
        # The barrier keeps this arithmetic out of the gathers' inner loops.
        index = lax.optimization_barrier(
            pages[:, None, :] * (2 * kv_heads) + jnp.arange(kv_heads)[:, None]
        )

        def gather(index: Array, *shape: int) -> Array:
            slabs = cache.reshape(-1, *shape).at[index]
            bits = slabs.get(mode="promise_in_bounds", wrap_negative_indices=False)
            return lax.bitcast_convert_type(bits, dtype)

        keys = gather(index, size, self.page_size).swapaxes(2, 3)
        values = gather(index + kv_heads, self.page_size, size)
        return keys.reshape(tiles, kv_heads, size, -1), values.reshape(tiles, kv_heads, -1, size)
