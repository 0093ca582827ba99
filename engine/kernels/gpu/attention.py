"""What one thread block does, in Pallas on Triton. Softmax is in base 2, which a GPU has built in.

A partial result is a weighted mean of values, and the log of the weights' total.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ....sampling.shapes import Array, Int
from ..masking import is_visible, oldest_seen, soft_cap


class WorkItems(NamedTuple):
    slot: Int[Array, "items"]
    first_token: Int[Array, "items"]
    token_count: Int[Array, "items"]  # 0 in padding
    first_position: Int[Array, "items"]
    split: Int[Array, "items"]
    splits: Int[Array, "items"]
    first_partial: Int[Array, "items"]


class Lines(NamedTuple):
    """Where each token's partial results lie. All are 0 for a token that is in no tile."""

    first: Int[Array, "tokens"]
    stride: Int[Array, "tokens"]
    splits: Int[Array, "tokens"]


def blocks_seen(first: Array, last: Array, block: int, window: int | None) -> tuple[Array, Array]:
    """The range of aligned blocks of keys that the positions from `first` to `last` see."""
    return lax.div(oldest_seen(first, window), block), lax.div(last, block) + 1


LOWEST = float(jnp.finfo(jnp.float32).min)
LOG2_E = math.log2(math.e)

Running = tuple[Array, Array, Array]  # an online softmax's peak, total and weighted sum


def attend_item(
    items: Any,
    page_table: Any,
    queries: Any,  # [tokens x heads, size]
    cache: Any,  # [pages x page size x KV heads x 2, size]
    *partials: Any,  # the last two are the outputs: [lines x heads, size] and [lines x heads]
    rows: int,
    kv_heads: int,
    group: int,
    page_size: int,
    block: int,
    window: int | None,
    logit_softcap: float | None,
) -> None:
    """For one KV head, and all the query heads that share it."""
    means, log_totals = partials[-2:]
    index, kv_head = lax.div(pl.program_id(0), kv_heads), lax.rem(pl.program_id(0), kv_heads)
    item = WorkItems(*(items[field, index] for field in range(len(WorkItems._fields))))
    precision = lax.Precision.HIGHEST if cache.dtype == jnp.float32 else None
    product = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(item.token_count > 0)
    def _() -> None:
        # Surplus rows and keys repeat real ones, so nothing outside the context is read.
        row = jnp.arange(rows)
        offset = jnp.minimum(lax.div(row, group), item.token_count - 1)
        own = (offset * kv_heads + kv_head) * group + lax.rem(row, group)
        q = queries[item.first_token * kv_heads * group + own, :]
        q_positions = (item.first_position + offset)[:, None]
        last = item.first_position + item.token_count - 1

        def add_block(index: Array, running: Running) -> Running:
            peak, total, weighted = running
            positions = index * block + jnp.arange(block)
            read = jnp.minimum(positions, last)
            pages = page_table[item.slot, lax.div(read, page_size)]
            slabs = ((pages * page_size + lax.rem(read, page_size)) * kv_heads + kv_head) * 2
            keys, values = cache[slabs, :], cache[slabs + 1, :]
            scores = soft_cap(product(q, keys.T), logit_softcap) * LOG2_E
            scores = jnp.where(
                is_visible(q_positions, positions[None, :], window), scores, -jnp.inf
            )
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            added = product(weights.astype(cache.dtype), values)
            return new_peak, total * decay + weights.sum(axis=1), weighted * decay[:, None] + added

        begin, end = blocks_seen(item.first_position, last, block, window)
        share = lax.div(end - begin + item.splits - 1, item.splits)
        begin += item.split * share
        end = jnp.minimum(begin + share, end)
        peak, total, weighted = lax.fori_loop(begin, end, add_block, _nothing_yet(q.shape))
        # A split that a query sees nothing of has a total of 0, and so no share in the merge.
        line = item.first_partial * kv_heads * group + own
        means[line, :] = weighted * (1 / jnp.where(total == 0, 1, total))[:, None]
        log_totals[line] = peak + jnp.log(total) * LOG2_E


def merge_splits(
    table: Any, means: Any, log_totals: Any, out: Any, *, heads: int, at_once: int
) -> None:
    """For a few pairs of a token and a head. Loads go `at_once`, so that their waits overlap."""
    pair = pl.program_id(0) * out.shape[0] + jnp.arange(out.shape[0])
    token, head = lax.div(pair, heads), lax.rem(pair, heads)
    lines = Lines(*(table[field, token] for field in range(len(Lines._fields))))

    def read(split: Array) -> tuple[Array, Array]:
        real = split < lines.splits
        line = (lines.first + jnp.where(real, split, 0) * lines.stride) * heads + head
        return jnp.where(real, log_totals[line], -jnp.inf), means[line, :]

    def add_splits(turn: Array, running: Running) -> Running:
        peak, total, weighted = running
        partials = [read(turn * at_once + each) for each in range(at_once)]
        new_peak = functools.reduce(jnp.maximum, [log_total for log_total, _ in partials], peak)
        decay = jnp.exp2(peak - new_peak)
        total, weighted = total * decay, weighted * decay[:, None]
        for log_total, mean in partials:
            weight = jnp.exp2(log_total - new_peak)
            total, weighted = total + weight, weighted + weight[:, None] * mean
        return new_peak, total, weighted

    turns = lax.div(lines.splits.max() + at_once - 1, at_once)
    _, total, weighted = lax.fori_loop(0, turns, add_splits, _nothing_yet(out.shape))
    out[...] = jnp.where(lines.splits[:, None] > 0, weighted / total[:, None], 0).astype(out.dtype)


def _nothing_yet(shape: tuple[int, ...]) -> Running:
    zeros = jnp.zeros(shape[0], jnp.float32)
    return zeros + LOWEST, zeros, jnp.zeros(shape, jnp.float32)
