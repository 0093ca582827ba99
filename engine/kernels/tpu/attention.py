"""Our own paged attention kernel, for what JAX's cannot do: sinks, a latent cache and dense FP8.

The cache is [pages, page size, columns], with the KV heads side by side (see `HeadColumns`). The
queries of one KV head are a matrix whose lines run over tokens, and then over the heads of a group.
The step's tokens are cut into fixed blocks, and one program attends one row's tokens in one block.
It copies only the pages that they see, and copies the next keys while it works on these.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from ....sampling.shapes import Array, Float, Int
from ...architecture.state import PagedState
from ..masking import is_visible, sink_weight, soft_cap, window_start
from ..tiling import assign_tiles, round_up
from . import LANES

SUBLANES = 16  # of bfloat16 in a vector register; a slice of lines starts at a multiple of this
# These keep the kernel within the 16 MiB of VMEM that any chip gives it by default.
MAX_LINES, MAX_LINES_BYTES = 512, 5 * 2**20
INVARIANT_LINES = 64  # with batch invariance a decode costs a whole block, so blocks are small
MAX_KEYS, MAX_KEYS_BYTES, MAX_SCORES = 1024, 2 * 2**20, 2**18


class HeadColumns(NamedTuple):
    """Where one KV head's key and value lie among its columns. The key comes first.

    The kernel reads whole registers. So a query is padded with zeros over whatever shares the key's
    last one, and a result has spare columns for whatever shares the value's.
    """

    key_width: int
    value_start: int
    values: slice  # the whole registers that hold the value
    width: int

    @classmethod
    def of(cls, state: PagedState) -> "HeadColumns":
        key_width = round_up(state.head_size, LANES)
        if state.latent_size:
            start = 0
        else:
            start = state.head_size if 2 * state.head_size <= LANES else key_width
        values = slice(start // LANES * LANES, round_up(start + state.value_size, LANES))
        return cls(key_width, start, values, max(key_width, values.stop))

    @property
    def value_width(self) -> int:
        return self.values.stop - self.values.start


class Segments(NamedTuple):
    """Each segment is the tokens that one row has in one block. All this is in scalar memory."""

    row: Int[Array, "segments"]
    block: Int[Array, "segments"]
    first: Int[Array, "segments"]  # its first token, counted from the block's start
    length: Int[Array, "segments"]
    position: Int[Array, "segments"]  # of its first token, counted from the row's first page
    total: Int[Array, "1"]  # the segments after these are padding


def block_tokens(state: PagedState, tokens: int, dtype: DTypeLike, invariant: bool = False) -> int:
    """The tokens in a block of queries of this dtype. Their lines fill whole registers."""
    columns, group = HeadColumns.of(state), state.heads // state.kv_heads
    # Queries, results and sinks have two buffers each. The softmax's state is float32.
    line_bytes = 2 * (columns.key_width + columns.value_width) * jnp.dtype(dtype).itemsize
    line_bytes += 4 * (columns.value_width + 4 * LANES)
    lines = min(
        INVARIANT_LINES if invariant else MAX_LINES,
        MAX_LINES_BYTES // (state.kv_heads * line_bytes),
    )
    unit = SUBLANES // math.gcd(group, SUBLANES)
    return unit * max(1, min(lines // (group * unit), pl.cdiv(tokens, unit)))


def block_pages(state: PagedState, tokens_in_block: int, cache: Any) -> int:
    """The pages in a block of keys. It is scored whole, so it is no larger than a window needs."""
    _, page_size, width = cache.shape
    lines = tokens_in_block * state.heads // state.kv_heads
    # Each head's keys and values are also held in float32 for a while.
    key_bytes = max(width * cache.dtype.itemsize, 4 * width // state.kv_heads)
    keys = min(MAX_KEYS, MAX_SCORES // lines, MAX_KEYS_BYTES // key_bytes) // LANES * LANES
    if state.window:
        keys = min(keys, round_up(state.window + tokens_in_block + page_size - 2, LANES))
    return pl.cdiv(max(keys, LANES), page_size)


def find_segments(
    query_starts: Int[Array, "rows+1"], lengths: Int[Array, "rows"], tokens: int, block: int
) -> Segments:
    """`lengths` counts each row's keys, of which the last is its last query's."""
    starts, ends = query_starts[:-1], query_starts[1:]
    counts = jnp.where(starts < ends, (ends - 1) // block + 1 - starts // block, 0)
    row, nth, _ = assign_tiles(counts, min(tokens, len(counts) + pl.cdiv(tokens, block)))
    index = jnp.minimum(starts[row] // block + nth, (tokens - 1) // block)
    first = jnp.maximum(starts[row], index * block)
    length = jnp.minimum(ends[row], (index + 1) * block) - first
    position = lengths[row] - (ends[row] - first)
    return Segments(row, index, first - index * block, length, position, counts.sum()[None])


class _Softmax(NamedTuple):
    """An online softmax's state in VMEM, for each KV head and line."""

    row_max: Any
    row_sum: Any
    acc: Any


def _kernel(
    state: PagedState,
    short_lengths: tuple[int, ...],
    invariant: bool,
    segments: Segments,
    page_table: Any,  # [rows, pages]
    queries: Any,  # [kv_heads, lines, key width]: one block
    sinks: Any,  # [kv_heads, lines, 1], or None
    cache: Any,
    out: Any,  # [kv_heads, lines, value width]; it stays in VMEM for all the block's segments
    buffers: Any,  # [2, pages, page size, columns]
    semaphores: Any,
    next_buffer: Any,  # the one that the next segment's first keys are being copied to
    softmax: _Softmax,
) -> None:
    segment, (_, pages, page_size, _) = pl.program_id(0), buffers.shape
    columns, group = HeadColumns.of(state), state.heads // state.kv_heads

    def visible_pages(segment: Array) -> tuple[Array, Array]:
        first = segments.position[segment]
        end = pl.cdiv(first + segments.length[segment], page_size)
        unit = pages if invariant else 1
        return lax.div(window_start(first, state.window), page_size * unit) * unit, end

    def each_copy(act: Callable[[Any], None], segment: Array, index: Any, buffer: Any) -> None:
        begin, end = visible_pages(segment)
        begin += index * pages

        @pl.loop(0, jnp.minimum(pages, end - begin))
        def _(page: Array) -> None:
            source = cache.at[page_table[segments.row[segment], begin + page]]
            act(pltpu.make_async_copy(source, buffers.at[buffer, page], semaphores.at[buffer]))

    start_copies = partial(each_copy, lambda copy: copy.start())
    wait_for_copies = partial(each_copy, lambda copy: copy.wait())

    @pl.when(segment == 0)
    def _() -> None:
        next_buffer[0] = 0
        start_copies(segment, 0, 0)

    first, length = segments.first[segment], segments.length[segment]
    position, (begin, end) = segments.position[segment], visible_pages(segment)
    blocks = pl.cdiv(end - begin, pages)

    def attend(first_line: Any, count: int) -> None:
        """Attend these lines. Those of other segments get results too, which are not stored."""
        lines = pl.ds(first_line, count)
        offset = lax.div(first_line + _iota((count, 1), 0), group) - first
        for ref, value in zip(softmax, (jnp.finfo(jnp.float32).min, 0, 0), strict=True):
            ref[:, :count] = jnp.full((state.kv_heads, count, ref.shape[2]), value, jnp.float32)

        def add_block(index: Array, buffer: Array) -> Array:
            is_last = index + 1 == blocks
            following = jnp.where(is_last, segment + 1, segment)

            @pl.when(following < segments.total[0])
            def _() -> None:
                start_copies(following, jnp.where(is_last, 0, index + 1), 1 - buffer)

            wait_for_copies(segment, index, buffer)
            first_key, keys = (begin + index * pages) * page_size, pages * page_size
            visible = is_visible(position + offset, first_key + _iota((1, keys), 1), state.window)
            # The buffer may hold NaN beyond the context, which a weight of 0 would not cancel.
            key_positions = first_key + _iota((keys, 1), 0)
            in_context = key_positions < position + length
            if invariant and state.window:  # the block may start in pages that were given back
                in_context &= key_positions >= window_start(position, state.window)
            for head in range(state.kv_heads):
                q, at = queries[head, lines], head * columns.width
                k = buffers[buffer, :, :, at : at + columns.key_width]
                v = buffers[buffer, :, :, at + columns.values.start : at + columns.values.stop]
                k = k if k.dtype == q.dtype else k.astype(jnp.float32)
                v = jnp.where(in_context, v.astype(jnp.float32).reshape(keys, -1), 0)
                scores = _dot(q, k.reshape(keys, -1).astype(q.dtype), contracted=1)
                scores = jnp.where(visible, soft_cap(scores, state.logit_softcap), -jnp.inf)
                _add_scores(softmax, head, scores, v.astype(q.dtype))
            return 1 - buffer

        next_buffer[0] = lax.fori_loop(0, blocks, add_block, next_buffer[0])
        for head in range(state.kv_heads):
            row_max, row_sum, acc = (ref[head, :count] for ref in softmax)
            row_sum += sink_weight(None if sinks is None else sinks[head, lines], row_max)
            is_own, kept = (offset >= 0) & (offset < length), out[head, lines].astype(jnp.float32)
            out[head, lines] = jnp.where(is_own, acc / row_sum, kept).astype(out.dtype)

    def attend_few(count: int) -> None:
        start = jnp.minimum(lax.div(first * group, SUBLANES) * SUBLANES, all_lines - count)
        attend(pl.multiple_of(start, SUBLANES), count)

    # A short segment needs only the few whole registers that hold its tokens' lines.
    all_lines, covered = queries.shape[1], 0
    for most in short_lengths:
        count = round_up(most * group + SUBLANES - math.gcd(group, SUBLANES), SUBLANES)
        if count < all_lines:
            pl.when((covered < length) & (length <= most))(partial(attend_few, count))
            covered = most
    pl.when(length > covered if covered else True)(lambda: attend(0, all_lines))


def _add_scores(softmax: _Softmax, head: int, scores: Array, values: Array) -> None:
    at = head, slice(len(scores))
    row_max, row_sum, acc = (ref[at] for ref in softmax)
    new_max = jnp.maximum(row_max, scores.max(axis=1, keepdims=True))
    weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
    softmax.row_max[at] = new_max
    softmax.row_sum[at] = row_sum * rescale + weights.sum(axis=1, keepdims=True)
    softmax.acc[at] = acc * rescale + _dot(weights.astype(values.dtype), values, contracted=0)


def paged_attention(
    cache: Float[Array, "pages page_size columns"],
    queries: Float[Array, "tokens heads size"],
    sinks: Float[Array, "heads"] | None,
    segments: Segments,
    page_table: Int[Array, "rows pages"],
    state: PagedState,
    short_lengths: tuple[int, ...] = (1,),
    invariant: bool = False,
) -> Float[Array, "tokens heads value_size"]:
    """There must be at least one segment. Tokens in none are left uninitialised.

    For each of the rising `short_lengths`, the kernel has a cheaper path for segments that short.
    If `invariant`, it has only one path, and a block of keys starts at a multiple of its size.
    """
    (tokens, heads, size), kv_heads, columns = queries.shape, state.kv_heads, HeadColumns.of(state)
    block, group = block_tokens(state, tokens, queries.dtype, invariant), heads // kv_heads
    queries = jnp.pad(queries, ((0, -tokens % block), (0, 0), (0, columns.key_width - size)))
    grouped = queries.reshape(len(queries), kv_heads, group, -1).swapaxes(0, 1)
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(kv_heads, group, 1), (1, block, 1))
    lines = kv_heads, block * group

    def in_blocks(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((*lines, width), lambda i, segments, _: (0, segments.block[i], 0))

    out = pl.pallas_call(
        partial(_kernel, state, () if invariant else short_lengths, invariant),
        out_shape=jax.ShapeDtypeStruct(
            (kv_heads, len(queries) * group, columns.value_width), queries.dtype
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(segments.total[0],),
            in_specs=[
                in_blocks(columns.key_width),
                None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0)),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=in_blocks(columns.value_width),
            scratch_shapes=[
                pltpu.VMEM((2, block_pages(state, block, cache), *cache.shape[1:]), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                _Softmax(
                    *(pltpu.VMEM((*lines, n), jnp.float32) for n in (1, 1, columns.value_width))
                ),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="paged_attention",
    )(segments, page_table, grouped.reshape(kv_heads, -1, columns.key_width), sinks, cache)
    out = out.reshape(kv_heads, len(queries), group, -1).swapaxes(0, 1)[:tokens]
    start = columns.value_start - columns.values.start
    return out.reshape(tokens, heads, -1)[..., start : start + state.value_size]


def _dot(a: Array, b: Array, contracted: int) -> Array:
    """Contract `a`'s columns with this axis of `b`."""
    return lax.dot_general(
        a, b, (((1,), (contracted,)), ((), ())), preferred_element_type=jnp.float32
    )


def _iota(shape: tuple[int, int], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
