"""Chooses the block sizes of JAX's attention kernel, from JAX's table of tuned ones.

JAX's own lookup asks the local device, which is the wrong one when planning. It also wants an exact
match in a table that stops at contexts of 4,096, and otherwise takes 128 pages of any size.
"""

import math
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import (
    TUNED_BLOCK_SIZES,
)

from . import LANES

MAX_PAGES = 128  # the kernel unrolls one copy for each page of a block
# The smaller of the table's usual sizes, since a short row still copies a whole block.
KEYS_BEYOND_THE_TABLE = 2048
# The table's largest block of keys and values. Two of them are in VMEM, beside the scores.
MAX_BLOCK_BYTES = 8 * 2**20
VMEM_LIMIT_BYTES = 48 * 2**20  # every chip since v5e has at least 64 MiB
SMALL_BLOCK_KEYS, SMALL_BLOCK_BYTES, SMALL_BLOCK_QUERIES = 1024, 2 * 2**20, 32
# Two more limits bind only for large heads, and are a quarter as much for small blocks. They are on
# a block of queries with its results, and on one head's keys, which the kernel widens to float32.
MAX_QUERY_BYTES, MAX_WIDENED_BYTES = 16 * 2**20, 4 * 2**20

Shaped = jax.Array | jax.ShapeDtypeStruct


class Blocks(NamedTuple):
    pages: int
    queries: int
    vmem_limit_bytes: int | None


def small_blocks(queries: Shaped, cache: Shaped, table_pages: int) -> Blocks:
    """Blocks that fit in the VMEM that any chip gives a kernel by default."""
    _, page_size, slabs, size = cache.shape
    keys = min(SMALL_BLOCK_KEYS, SMALL_BLOCK_BYTES // (slabs * size * cache.dtype.itemsize))
    keys = min(keys, MAX_WIDENED_BYTES // 4 // (4 * size))
    pages = min(max(1, keys // page_size), table_pages)
    most_queries = _queries_within(MAX_QUERY_BYTES // 4, queries, cache)
    return Blocks(pages, min(SMALL_BLOCK_QUERIES, most_queries), None)


def tuned_blocks(queries: Shaped, cache: Shaped, table_pages: int) -> Blocks:
    """The blocks of the nearest entry in the table, for the chip that is being traced for."""
    generation = pltpu.get_tpu_info().generation
    if generation < 5:
        return small_blocks(queries, cache, table_pages)
    table = TUNED_BLOCK_SIZES.get(f"TPU v{generation}", TUNED_BLOCK_SIZES["TPU v6"])
    (tokens, heads, _), (_, page_size, slabs, size) = queries.shape, cache.shape
    heads, slabs = get_min_heads_per_blk(heads, slabs, queries.dtype, cache.dtype)
    context = table_pages * page_size

    def distance(entry: tuple) -> list[float]:
        _, _, its_heads, its_kv_heads, _, its_page_size, its_tokens, its_context = entry
        theirs = its_kv_heads, its_heads, its_context, its_page_size, its_tokens
        ours = slabs // 2, heads, pl.next_power_of_2(context), page_size, tokens
        return [abs(math.log(a / b)) for a, b in zip(theirs, ours, strict=True)]

    # JAX rounds a context up to a power of two, so it never finds the other entries.
    nearest = min((entry for entry in table if entry[-1].bit_count() == 1), key=distance)
    (its_pages, block_queries), its_page_size = table[nearest], nearest[5]
    keys = its_pages * its_page_size
    if context > max(entry[-1] for entry in table):
        keys = min(keys, KEYS_BEYOND_THE_TABLE)
    # The table has only bfloat16 heads of 128, and few of them. Larger ones get fewer keys.
    block_queries = min(block_queries, _queries_within(MAX_QUERY_BYTES, queries, cache))
    scores_per_key = block_queries * heads // (slabs // 2)
    bytes_per_key = max(slabs * size * cache.dtype.itemsize, 4 * scores_per_key)
    keys = min(keys, MAX_BLOCK_BYTES // pl.next_power_of_2(bytes_per_key))
    keys = min(keys, MAX_WIDENED_BYTES // (4 * size))
    pages = min(max(1, keys // page_size), table_pages, MAX_PAGES)
    return Blocks(pages, block_queries, VMEM_LIMIT_BYTES)


def _queries_within(budget: int, queries: Shaped, cache: Shaped) -> int:
    """Queries and results have two buffers each, and the accumulator is float32."""
    tokens, heads, size = queries.shape
    heads, _ = get_min_heads_per_blk(heads, cache.shape[2], queries.dtype, cache.dtype)
    token_bytes = pl.next_power_of_2(heads * size * (4 * queries.dtype.itemsize + 4))
    return min(tokens, max(1, budget // token_bytes))


def fit_to_window(blocks: Blocks, window: int, page_size: int) -> Blocks:
    """Shrink the blocks until they just cover a decode's window, since each is copied whole."""
    spanned = pl.cdiv(window - 1, page_size) + 1
    even_share = pl.cdiv(spanned, pl.cdiv(spanned, blocks.pages))
    unit = max(1, LANES // page_size)  # keys lie along the lanes of the scores
    return blocks._replace(pages=min(blocks.pages, pl.cdiv(even_share, unit) * unit))
