"""The split-KV paged attention kernels, in Pallas on Triton.

`attend_item` writes a partial result for each split of a context: the softmax-weighted mean of its
values, and the log-sum-exp (`lse`) of its scores. `merge_splits` combines them. Softmax is in base
2, for which a GPU has an instruction.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ....sampling.shapes import Array, Int
from ..masking import is_visible, soft_cap, window_start


class WorkItems(NamedTuple):
    """Each item is a tile of queries and one split of its keys; see attention/gpu_split_kv.py."""

    slot: Int[Array, "items"]
    first_token: Int[Array, "items"]
    token_count: Int[Array, "items"]  # 0 in padding
    first_position: Int[Array, "items"]
    split: Int[Array, "items"]  # which of the tile's `splits` this item reads
    splits: Int[Array, "items"]
    first_partial: Int[Array, "items"]  # where its first token's partial result goes


class PartialIndex(NamedTuple):
    """Locates each token's partial results: that of split i is at `first + i * stride`.

    All fields are 0 for a token that is in no tile.
    """

    first: Int[Array, "tokens"]
    stride: Int[Array, "tokens"]
    splits: Int[Array, "tokens"]


def visible_blocks(
    first: Array, last: Array, block: int, window: int | None
) -> tuple[Array, Array]:
    """Return the range [begin, end) of key blocks that positions `first` to `last` attend to."""
    return lax.div(window_start(first, window), block), lax.div(last, block) + 1


LOWEST = float(jnp.finfo(jnp.float32).min)
LOG2_E = math.log2(math.e)

SoftmaxState = tuple[Array, Array, Array]  # an online softmax's max, sum and accumulator


def attend_item(
    items: Any,
    page_table: Any,
    queries: Any,  # [tokens x heads, size]
    cache: Any,  # [pages x page size x KV heads x 2, size]
    *partials: Any,  # the last two are the outputs: [partials x heads, size], [partials x heads]
    rows: int,
    kv_heads: int,
    group: int,
    page_size: int,
    block: int,
    window: int | None,
    logit_softcap: float | None,
) -> None:
    """Attend one work item for one KV head and all the query heads that share it."""
    means, lse = partials[-2:]
    index, kv_head = lax.div(pl.program_id(0), kv_heads), lax.rem(pl.program_id(0), kv_heads)
    item = WorkItems(*(items[field, index] for field in range(len(WorkItems._fields))))
    precision = lax.Precision.HIGHEST if cache.dtype == jnp.float32 else None
    matmul = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(item.token_count > 0)
    def _() -> None:
        # Padding rows and keys repeat real ones, so nothing outside the context is read.
        row = jnp.arange(rows)
        offset = jnp.minimum(lax.div(row, group), item.token_count - 1)
        own = (offset * kv_heads + kv_head) * group + lax.rem(row, group)
        q = queries[item.first_token * kv_heads * group + own, :]
        q_positions = (item.first_position + offset)[:, None]
        last = item.first_position + item.token_count - 1

        def add_block(index: Array, state: SoftmaxState) -> SoftmaxState:
            row_max, row_sum, acc = state
            positions = index * block + jnp.arange(block)
            read = jnp.minimum(positions, last)
            pages = page_table[item.slot, lax.div(read, page_size)]
            slabs = ((pages * page_size + lax.rem(read, page_size)) * kv_heads + kv_head) * 2
            keys, values = cache[slabs, :], cache[slabs + 1, :]
            scores = soft_cap(matmul(q, keys.T), logit_softcap) * LOG2_E
            visible = is_visible(q_positions, positions[None, :], window)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_max = jnp.maximum(row_max, scores.max(axis=1))
            weights, rescale = jnp.exp2(scores - new_max[:, None]), jnp.exp2(row_max - new_max)
            added = matmul(weights.astype(cache.dtype), values)
            return new_max, row_sum * rescale + weights.sum(axis=1), acc * rescale[:, None] + added

        begin, end = visible_blocks(item.first_position, last, block, window)
        blocks_per_split = lax.div(end - begin + item.splits - 1, item.splits)
        begin += item.split * blocks_per_split
        end = jnp.minimum(begin + blocks_per_split, end)
        row_max, row_sum, acc = lax.fori_loop(begin, end, add_block, _initial_state(q.shape))
        # Where a split is fully masked for a query, its sum is 0, so the merge gives it no weight.
        at = item.first_partial * kv_heads * group + own
        means[at, :] = acc * (1 / jnp.where(row_sum == 0, 1, row_sum))[:, None]
        lse[at] = row_max + jnp.log(row_sum) * LOG2_E


def merge_splits(table: Any, means: Any, lse: Any, out: Any, *, heads: int, unroll: int) -> None:
    """Merge the partial results of a few (token, head) pairs.

    Each loop iteration loads `unroll` splits, so that the loads' latencies overlap.
    """
    pair = pl.program_id(0) * out.shape[0] + jnp.arange(out.shape[0])
    token, head = lax.div(pair, heads), lax.rem(pair, heads)
    index = PartialIndex(*(table[field, token] for field in range(len(PartialIndex._fields))))

    def read(split: Array) -> tuple[Array, Array]:
        real = split < index.splits
        at = (index.first + jnp.where(real, split, 0) * index.stride) * heads + head
        return jnp.where(real, lse[at], -jnp.inf), means[at, :]

    def add_splits(step: Array, state: SoftmaxState) -> SoftmaxState:
        row_max, row_sum, acc = state
        partials = [read(step * unroll + each) for each in range(unroll)]
        new_max = functools.reduce(jnp.maximum, [split_lse for split_lse, _ in partials], row_max)
        rescale = jnp.exp2(row_max - new_max)
        row_sum, acc = row_sum * rescale, acc * rescale[:, None]
        for split_lse, mean in partials:
            weight = jnp.exp2(split_lse - new_max)
            row_sum, acc = row_sum + weight, acc + weight[:, None] * mean
        return new_max, row_sum, acc

    steps = lax.div(index.splits.max() + unroll - 1, unroll)
    _, row_sum, acc = lax.fori_loop(0, steps, add_splits, _initial_state(out.shape))
    out[...] = jnp.where(index.splits[:, None] > 0, acc / row_sum[:, None], 0).astype(out.dtype)


def _initial_state(shape: tuple[int, ...]) -> SoftmaxState:
    zeros = jnp.zeros(shape[0], jnp.float32)
    return zeros + LOWEST, zeros, jnp.zeros(shape, jnp.float32)
