"""The split-KV paged attention kernels, in Triton.

`paged_attention` writes a partial result for each split of a context: the softmax-weighted mean of
its values, and the log-sum-exp (`lse`) of its scores. `merge_splits` combines them. Softmax is in
base 2, for which a GPU has an instruction. attention/gpu_split_kv.py defines the tables they read.
"""

# Triton compiles these bodies, and its types do not describe what it accepts in them.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false
# pyright: reportPossiblyUnboundVariable=false

import math

import numpy as np
import triton
import triton.language as tl

LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def paged_attention(
    items: tl.tensor,  # [fields, items]: a stacked `WorkItems`
    page_table: tl.tensor,  # [slots, table_width]
    queries: tl.tensor,  # [tokens, heads, size + rest]
    cache: tl.tensor,  # [pages, page size, KV heads, 2 x size], or size + rest if it is latent
    earlier_means: tl.tensor | None,  # an earlier launch's results, in the memory of the next two
    earlier_lse: tl.tensor | None,
    means: tl.tensor,  # [partials, heads, size]
    lse: tl.tensor,  # [partials, heads]
    rows: tl.constexpr,
    kv_heads: tl.constexpr,
    groups: tl.constexpr,  # of query heads; each KV head has one or more
    group: tl.constexpr,  # the heads in each
    size: tl.constexpr,
    rest: tl.constexpr,  # a latent key's columns beyond its value, or else 0
    page_size: tl.constexpr,
    table_width: tl.constexpr,
    block: tl.constexpr,
    window: tl.constexpr,
    logit_softcap: tl.constexpr,
    has_fp8: tl.constexpr,
) -> None:
    """Attend one work item for one group of query heads, which share a KV head."""
    item = items + tl.program_id(0) // groups
    field = tl.num_programs(0) // groups  # the stride from one of an item's fields to the next
    token_count = tl.load(item + 2 * field)
    if token_count == 0:
        return
    own_group, slot, first_token = tl.program_id(0) % groups, tl.load(item), tl.load(item + field)
    first, split = tl.load(item + 3 * field), tl.load(item + 4 * field)
    splits, first_partial = tl.load(item + 5 * field), tl.load(item + 6 * field)

    # Padding rows and keys repeat real ones, so nothing outside the context is read.
    row, column = tl.arange(0, rows), tl.arange(0, size)[None, :]
    offset = tl.minimum(row // group, token_count - 1)
    own = (offset * groups + own_group) * group + row % group
    query_rows = queries + (first_token.to(tl.int64) * groups * group + own)[:, None] * (
        size + rest
    )
    q = tl.load(query_rows + column)
    if rest > 0:
        rest_column = size + tl.arange(0, rest)[None, :]
        q_rest = tl.load(query_rows + rest_column)
    q_positions, last = (first + offset)[:, None], first + token_count - 1
    kv_head = own_group // (groups // kv_heads)

    oldest = 0
    if window is not None:
        oldest = tl.maximum(first - window + 1, 0)
    begin, end = oldest // block, last // block + 1  # the blocks it sees, as in `visible_blocks`
    blocks_per_split = tl.cdiv(end - begin, splits)
    begin += split * blocks_per_split
    end = tl.minimum(begin + blocks_per_split, end)

    row_max, row_sum, acc = _empty_softmax(rows, size)
    for index in range(begin, end):
        positions = index * block + tl.arange(0, block)
        read = tl.minimum(positions, last)
        if window is not None:
            read = tl.maximum(read, oldest)
        pages = tl.load(page_table + slot * table_width + read // page_size)
        cached = (pages * page_size + read % page_size).to(tl.int64)
        slabs = cache + (cached * kv_heads + kv_head)[:, None] * (size + (rest or size))
        keys = _load_cached(slabs + column, q.dtype, has_fp8)
        values = keys if rest > 0 else _load_cached(slabs + column + size, q.dtype, has_fp8)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if rest > 0:
            keys_rest = _load_cached(slabs + rest_column, q.dtype, has_fp8)
            scores = tl.dot(q_rest, tl.trans(keys_rest), scores, "ieee")
        if logit_softcap is not None:
            scores = logit_softcap * _tanh(scores * (1 / logit_softcap))
        visible = is_visible(q_positions, positions[None, :], window)
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], "ieee")

    # Where a split is fully masked for a query, its sum is 0, so the merge gives it no weight.
    at = first_partial.to(tl.int64) * groups * group + own
    mean = acc * (1 / tl.where(row_sum == 0, 1, row_sum))[:, None]
    real = row < token_count * group
    tl.store(means + at[:, None] * size + column, mean, real[:, None])
    tl.store(lse + at, row_max + tl.log2(row_sum), real)


@triton.jit
def merge_splits(
    index: tl.tensor,  # [fields, tokens]: a stacked `PartialIndex`
    means: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor | None,  # [heads]
    out: tl.tensor,  # [tokens, heads, size]
    heads: tl.constexpr,
    size: tl.constexpr,
    pairs: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    """Merge the partial results of a few (token, head) pairs.

    Each loop iteration loads `unroll` splits, so that the loads' latencies overlap.
    """
    pair, column = tl.program_id(0) * pairs + tl.arange(0, pairs), tl.arange(0, size)[None, :]
    token, field = index + pair // heads, tl.num_programs(0) * pairs // heads
    first, stride, splits = tl.load(token), tl.load(token + field), tl.load(token + 2 * field)

    row_max, row_sum, acc = _empty_softmax(pairs, size)
    for start in range(0, tl.max(splits), unroll):
        new_max, split_lses, split_means = row_max, (), ()
        for each in tl.static_range(unroll):
            real = start + each < splits
            at = ((first + tl.where(real, start + each, 0) * stride) * heads + pair % heads).to(
                tl.int64
            )
            split_lse = tl.where(real, tl.load(lse + at), float("-inf"))
            split_lses += (split_lse,)
            split_means += (tl.load(means + at[:, None] * size + column),)
            new_max = tl.maximum(new_max, split_lse)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
        for each in tl.static_range(unroll):
            weight = tl.exp2(split_lses[each] - row_max)
            row_sum, acc = row_sum + weight, acc + weight[:, None] * split_means[each]
    if sinks is not None:
        row_sum += tl.exp2(tl.load(sinks + pair % heads) * LOG2_E - row_max)
    merged = tl.where(splits[:, None] > 0, acc / row_sum[:, None], 0)
    tl.store(out + pair.to(tl.int64)[:, None] * size + column, merged)


@triton.jit
def is_visible(
    query_position: tl.tensor, key_position: tl.tensor, window: tl.constexpr
) -> tl.tensor:
    visible = key_position <= query_position
    if window is not None:
        visible &= key_position > query_position - window
    return visible


@triton.jit
def _load_cached(pointers: tl.tensor, dtype: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Load keys or values, and widen them to `dtype` if they are the bits of FP8."""
    loaded = tl.load(pointers)
    if loaded.dtype == tl.uint8:
        if has_fp8:
            loaded = loaded.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # as `Float8Cache` in kernels/cpu/csrc/kv_cache.h does
            half = (loaded.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            loaded = (half | ((half + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256
    return loaded.to(dtype)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)


@triton.jit
def _empty_softmax(rows: tl.constexpr, size: tl.constexpr) -> tuple[tl.tensor, ...]:
    """An online softmax's max, sum and accumulator, before its first scores."""
    zeros = tl.zeros((rows,), tl.float32)
    return zeros + LOWEST, zeros, tl.zeros((rows, size), tl.float32)
