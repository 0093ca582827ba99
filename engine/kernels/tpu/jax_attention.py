"""JAX's ragged paged attention kernel, with the padding and the guards that it needs.

Its cache is [pages, page size, slabs, size]: each slab of keys is followed by one of their values.
The kernel knows no positions. It aligns a row's last query with its last key, so a row may lose
pages at its start, or tokens at its end, and the others still attend as they should.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from ....sampling.shapes import Array, Bool, Float, Int
from ...architecture.state import PagedState
from . import LANES
from .attention_blocks import fit_to_window, small_blocks, tuned_blocks

# A key or a value beyond this counts as infinite, since a sum of its products could overflow.
MAX_MAGNITUDE = 2.0**60


class Rows(NamedTuple):
    """Each row's queries, and the keys that a kernel reads for it."""

    total: Int[Array, "1"]  # the rows after these are padding
    query_starts: Int[Array, "rows+1"]
    lengths: Int[Array, "rows"]
    pages: Int[Array, "rows pages"]


def token_shape(state: PagedState) -> tuple[int, int]:
    """A token's slabs and their size. The kernel takes 1, 2, 4 or a multiple of 8 of each kind."""
    slabs = pl.cdiv(state.kv_heads, _heads_per_slab(state))
    slabs = pl.next_power_of_2(slabs) if slabs < 8 else pl.cdiv(slabs, 8) * 8
    return 2 * slabs, pl.cdiv(state.head_size, LANES) * LANES


def to_slabs(
    keys_and_values: Sequence[Array], state: PagedState
) -> Float[Array, "tokens slabs size"]:
    (slabs, size), packed = token_shape(state), _heads_per_slab(state)
    padded = (_pad_heads(x, slabs // 2 * packed, size // packed) for x in keys_and_values)
    both = jnp.stack([x.reshape(len(x), -1, size) for x in padded], axis=2)
    return both.reshape(-1, slabs, size)


def is_nonfinite(slabs: Float[Array, "tokens slabs size"]) -> Bool[Array, "tokens"]:
    return ~(jnp.abs(slabs) < MAX_MAGNITUDE).all(axis=(1, 2))


def attend(
    cache: Float[Array, "pages page_size slabs size"],
    queries: Float[Array, "tokens heads size"],
    rows: Rows,
    nonfinite: Bool[Array, "tokens"],
    state: PagedState,
    tuned: bool,
) -> Float[Array, "tokens heads size"]:
    """There must be at least one row. Tokens in none are left uninitialised."""
    _, page_size, slabs, size = cache.shape
    packed, group = _heads_per_slab(state), state.heads // state.kv_heads
    queries = _pad_heads(queries, group * packed * slabs // 2, size // packed)
    in_first_half = (jnp.arange(queries.shape[1]) // group % 2 == 0)[:, None]
    if packed > 1:  # a query is zero in the half of a slab that is another head's
        halves = jnp.where(in_first_half, queries, 0), jnp.where(in_first_half, 0, queries)
        queries = jnp.concatenate(halves, axis=-1)
    blocks = (tuned_blocks if tuned else small_blocks)(queries, cache, rows.pages.shape[1])
    blocks = blocks if state.window is None else fit_to_window(blocks, state.window, page_size)
    cut, spoiled = _cut_at_nonfinite(nonfinite, rows.query_starts)
    out = ragged_paged_attention(
        queries,
        cache,
        rows.lengths - cut,
        rows.pages,
        rows.query_starts.at[1:].subtract(cut),
        rows.total,
        sliding_window=state.window,
        soft_cap=state.logit_softcap,
        num_kv_pages_per_block=blocks.pages,
        num_queries_per_block=blocks.queries,
        vmem_limit_bytes=blocks.vmem_limit_bytes,
    )
    if packed > 1:
        out = jnp.where(in_first_half, *jnp.split(out, 2, axis=-1))
    return jnp.where(spoiled[:, None, None], jnp.nan, out[:, : state.heads, : state.head_size])


def _heads_per_slab(state: PagedState) -> int:
    """Two small heads lie side by side in the lanes, or padding would double the cache."""
    return 2 if 2 * state.head_size <= LANES and state.kv_heads > 1 else 1


def _pad_heads(x: Float[Array, "tokens heads size"], heads: int, size: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, heads - x.shape[1]), (0, size - x.shape[2])))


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
