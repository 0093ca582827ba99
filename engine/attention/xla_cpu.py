"""The XLA backend for a CPU, where copying pages out of the cache would be most of the cost."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture.state import PagedState
from ..kernels.masking import is_visible, sink_weight, soft_cap, window_start
from ..limits import RESERVED_PAGE
from .storage import from_stored
from .xla import Plan, XlaAttention

# Dot products are cut into sums of this many terms. LLVM unrolls sums so short, and then vectorises
# the loop around them.
KEY_TERMS = 16
VALUE_TERMS = 8


@dataclass(frozen=True)
class CpuAttention(XlaAttention):
    """Stores each head's keys or values of a page as one contiguous slab, with keys transposed.

    That is the order in which the matmuls read them. The reshapes here are free only in untiled
    memory: a TPU would copy the whole cache for each.

    A latent cache keeps the base class's layout and matmuls, since many heads share each copy.
    """

    decode_keys: int = 64
    # Key blocks in one loop iteration: enough for several cores, and few enough for their caches.
    decode_blocks: int = 16
    draft_tiles: int = 1  # a padding tile would cost as much as a real one
    prefill_queries: int = 128
    prefill_keys: int = 256

    def _page_shape(self, state: PagedState) -> tuple[int, ...]:
        if state.latent_size:
            return super()._page_shape(state)
        return 2, state.kv_heads, self.page_size, state.head_size

    def _store(self, cache: Array, pages: Array, offsets: Array, parts: Sequence[Array]) -> Array:
        if len(parts) == 1:
            return super()._store(cache, pages, offsets, parts)
        keys, values = parts
        as_keys = cache.reshape(*cache.shape[:3], -1, self.page_size)
        cache = as_keys.at[pages, 0, :, :, offsets].set(keys).reshape(cache.shape)
        return cache.at[pages, 1, :, offsets].set(values)

    def _read(self, cache: Array, pages: Array, state: PagedState) -> tuple[Array, Array]:
        if state.latent_size:
            return super()._read(cache, pages, state)
        tiles, kv_heads, size = pages.shape[0], state.kv_heads, state.head_size
        key_slabs, value_slabs = _slab_indices(cache, pages)
        keys = _gather(cache, key_slabs, size, self.page_size).swapaxes(2, 3)
        values = _gather(cache, value_slabs, self.page_size, size)
        return keys.reshape(tiles, kv_heads, size, -1), values.reshape(tiles, kv_heads, -1, size)

    def _attend_decodes(
        self, cache: Array, queries: Array, sinks: Array | None, plan: Plan, state: PagedState
    ) -> Float[Array, "tokens heads value_size"]:
        """Loop over all rows' key blocks as one flat list, so no row waits on a longer one."""
        if state.latent_size:
            return super()._attend_decodes(cache, queries, sinks, plan, state)
        batch, (tokens, heads, size) = plan.batch, queries.shape
        kv_heads, window = state.kv_heads, state.window
        rows, block_pages = (
            min(tokens, len(batch.slots)),
            max(1, self.decode_keys // self.page_size),
        )
        block, width = block_pages * self.page_size, min(self.decode_blocks, 4 * rows)
        grouped = queries[:rows].reshape(rows, kv_heads, -1, size).astype(jnp.float32)
        positions, is_decode = batch.positions[:rows], jnp.arange(rows) < batch.decode_count
        skipped = window_start(positions, window) // block
        ends = jnp.cumsum(jnp.where(is_decode, positions // block + 1 - skipped, 0))

        def add_blocks(
            step: Array, carry: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            row_max, row_sum, acc = carry
            item = step * width + jnp.arange(width)
            row = (ends <= item[:, None]).sum(axis=1)  # equals `rows` past the list's end
            last = jnp.where(row < rows, positions[row], -1)[:, None]
            # The block's index in its row, counted back from the row's last block.
            index = last // block - (ends[row] - 1 - item)[:, None]
            columns = index * block_pages + jnp.arange(block_pages)
            first_column = window_start(last, window) // self.page_size
            in_context = (columns >= first_column) & (columns * self.page_size <= last)
            pages = batch.page_table[batch.slots[row][:, None], columns]
            key_slabs, value_slabs = _slab_indices(
                cache, jnp.where(in_context, pages, RESERVED_PAGE)
            )
            visible = lax.optimization_barrier(
                is_visible(last, index * block + jnp.arange(block), window)
            )

            scores = soft_cap(_score(grouped[row], cache, key_slabs), state.logit_softcap)
            scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
            new_max = row_max.at[row].max(scores.max(axis=-1, keepdims=True), mode="drop")
            weights, rescale = jnp.exp(scores - new_max[row]), jnp.exp(row_max - new_max)
            mixed = _mix(weights, visible, cache, value_slabs)
            return (
                new_max,
                (row_sum * rescale).at[row].add(weights.sum(axis=-1, keepdims=True), mode="drop"),
                (acc * rescale).at[row].add(mixed, mode="drop"),
            )

        zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        start = (zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(grouped))
        row_max, row_sum, acc = lax.fori_loop(0, -(-ends[-1] // width), add_blocks, start)
        row_sum += sink_weight(None if sinks is None else sinks.reshape(kv_heads, -1, 1), row_max)
        out = jnp.where(is_decode[:, None, None], (acc / row_sum).reshape(-1, heads, size), 0)
        return jnp.pad(out, ((0, tokens - rows), (0, 0), (0, 0)))


Slabs = Int[Array, "tiles kv_heads pages"]


def _slab_indices(cache: Array, pages: Int[Array, "tiles pages"]) -> tuple[Slabs, Slabs]:
    """Return the indices of the key slabs and of the value slabs in `pages`.

    The barrier keeps this arithmetic out of the gathers' inner loops.
    """
    kv_heads = cache.shape[2]
    index = lax.optimization_barrier(
        pages[:, None] * (2 * kv_heads) + jnp.arange(kv_heads)[:, None]
    )
    return index, index + kv_heads


def _gather(cache: Array, slabs: Slabs, *shape: int) -> Array:
    found = cache.reshape(-1, *shape).at[slabs]
    bits = found.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return from_stored(bits)


def _sum_each(products: Sequence[Array], axis: int) -> Sequence[Array]:
    """Sum each array over `axis`, in one variadic reduction.

    XLA fuses a gather into such a reduction, so the pages are read in place. A plain sum or a dot
    would become a library call, which needs the pages copied out first.
    """
    operands = (*products, products[0]) if len(products) == 1 else tuple(products)
    zeros = (np.float32(0),) * len(operands)
    sums = lax.reduce(operands, zeros, lambda a, b: tuple(map(operator.add, a, b)), (axis,))
    return sums[: len(products)]


def _add_up(x: Array, axis: int) -> Array:
    """Sum over `axis` with explicit additions, which XLA fuses with the operations that follow."""
    return functools.reduce(operator.add, jnp.unstack(x, axis=axis))


def _score(
    queries: Float[Array, "tiles kv_heads group size"], cache: Array, slabs: Slabs
) -> Float[Array, "tiles kv_heads group keys"]:
    """Compute `queries @ keys.T`, reading the keys in place."""
    tiles, kv_heads, group, size = queries.shape
    terms = math.gcd(size, KEY_TERMS)
    keys = _gather(cache, slabs, size // terms, terms, cache.shape[3]).astype(jnp.float32)
    queries = lax.optimization_barrier(queries).reshape(tiles, kv_heads, group, 1, -1, terms, 1)
    parts = _sum_each([keys * query for query in jnp.unstack(queries, axis=2)], axis=4)
    return jnp.stack([_add_up(part, 3).reshape(tiles, kv_heads, -1) for part in parts], axis=2)


def _mix(
    weights: Float[Array, "tiles kv_heads group keys"],
    visible: Array,
    cache: Array,
    slabs: Slabs,
) -> Float[Array, "tiles kv_heads group size"]:
    """Compute `weights @ values`, reading the values in place."""
    (tiles, kv_heads, pages), (page_size, size) = slabs.shape, cache.shape[3:]
    terms = math.gcd(page_size, VALUE_TERMS)
    shape = pages, page_size // terms, terms, 1
    values = _gather(cache, slabs, *shape[1:3], size).astype(jnp.float32)
    values = jnp.where(visible.reshape(tiles, 1, *shape), values, 0)  # masked values may be NaN
    weights = lax.optimization_barrier(weights).reshape(tiles, kv_heads, -1, *shape)
    parts = _sum_each([values * weight for weight in jnp.unstack(weights, axis=2)], axis=4)
    return jnp.stack([_add_up(p.reshape(tiles, kv_heads, -1, size), 2) for p in parts], axis=2)
