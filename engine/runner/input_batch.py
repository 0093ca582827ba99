"""Lays a step out as one int32 array, padded to a bucket, for a single transfer."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from ..limits import RESERVED_PAGE, Limits
from ..scheduler.scheduler import Chunk

# Stands in for the id of a slot's last sampled token, which the host has not read yet.
FROM_DEVICE = -1


class InputBatch(NamedTuple):
    """Views into a packed step: NumPy arrays on the host, JAX arrays inside a program."""

    ids: Any  # [tokens], as are the next three
    positions: Any
    token_slots: Any
    write_pages: Any
    context_lengths: Any  # [slots], as is the next
    row_slots: Any
    query_starts: Any  # [slots + 1]
    counts: Any  # [2]: the number of rows, and of leading rows that are decodes


def fields(packed: Any, slots: int) -> InputBatch:
    tokens = (packed.shape[0] - _packed_size(0, slots)) // 4
    views, start = [], 0
    for size in (tokens, tokens, tokens, tokens, slots, slots, slots + 1, 2):
        views.append(packed[start : start + size])
        start += size
    return InputBatch(*views)


def _packed_size(tokens: int, slots: int) -> int:
    return 4 * tokens + 3 * slots + 3


def bucket_for(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)]


def pack_step(chunks: Sequence[Chunk], limits: Limits, bucket: int) -> np.ndarray:
    ids, positions, token_slots, write_pages, sizes = [], [], [], [], []
    page_size = limits.page_size
    for sequence, start, size, _ in chunks:
        sizes.append(size)
        if size == 1:
            ids.append(FROM_DEVICE if sequence.in_flight else sequence.tokens[start])
            positions.append(start)
            token_slots.append(sequence.slot)
            write_pages.append(sequence.pages[start // page_size])
        else:
            span = range(start, start + size)
            ids += sequence.tokens[start : start + size]
            positions += span
            token_slots += [sequence.slot] * size
            write_pages += [sequence.pages[position // page_size] for position in span]

    packed = np.zeros(_packed_size(bucket, limits.max_num_seqs), np.int32)
    out, rows, tokens = fields(packed, limits.max_num_seqs), len(chunks), len(ids)
    out.ids[:tokens], out.positions[:tokens] = ids, positions
    out.token_slots[:tokens], out.token_slots[tokens:] = token_slots, limits.padding_slot
    out.write_pages[:tokens], out.write_pages[tokens:] = write_pages, RESERVED_PAGE
    ends = np.arange(1, rows + 1) if tokens == rows else [*accumulate(sizes)]
    out.query_starts[1 : rows + 1], out.query_starts[rows + 1 :] = ends, tokens
    out.context_lengths[:rows] = out.positions[out.query_starts[1 : rows + 1] - 1] + 1
    out.row_slots[:rows] = out.token_slots[out.query_starts[:rows]]
    out.row_slots[rows:] = limits.padding_slot
    longer = (row for row, size in enumerate(sizes) if size > 1)
    out.counts[:] = rows, rows if tokens == rows else next(longer)
    return packed


def pack_pairs(pairs: Sequence[tuple[int, int]], bucket: int, padding: int) -> np.ndarray:
    """Returns [bucket, 2]: a token's index in the step, and its slot or the next token."""
    packed = np.full((bucket, 2), (0, padding), np.int32)
    packed.flat[: 2 * len(pairs)] = [*chain.from_iterable(pairs)]  # NumPy is slow to read tuples
    return packed
