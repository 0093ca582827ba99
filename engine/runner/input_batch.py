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
# Stands in for a token's index in the step, where its slot's hidden state was kept from earlier.
HELD = -1


class InputBatch(NamedTuple):
    """Views into a packed step: NumPy arrays on the host, JAX arrays inside a program."""

    ids: Any  # [tokens], as are the next two
    positions: Any
    token_slots: Any
    write_pages: Any  # [tables, tokens]
    write_entries: Any  # [tokens], or empty for a model with no recurrent state
    long: Any  # [tokens], or empty for a model without LongRoPE
    context_lengths: Any  # [slots], as is the next
    row_slots: Any
    read_entries: Any  # [slots], or empty like `write_entries`
    query_starts: Any  # [slots + 1]
    counts: Any  # [2]: the number of rows, and of leading rows that are decodes


def fields(packed: Any, limits: Limits) -> InputBatch:
    by_token, by_slot = _sizes(limits)
    tokens = (packed.shape[0] - sum(by_slot)) // sum(by_token)
    views, start = [], 0
    for size in (*(count * tokens for count in by_token), *by_slot):
        views.append(packed[start : start + size])
        start += size
    views[3] = views[3].reshape(len(limits.tables), tokens)
    return InputBatch(*views)


def _sizes(limits: Limits) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The leading fields' sizes for each token, and then the others' whole sizes."""
    recurrent, slots = bool(limits.state_entries), limits.max_num_seqs
    return (
        (1, 1, 1, len(limits.tables), recurrent, bool(limits.rotary_switch)),
        (slots, slots, slots * recurrent, slots + 1, 2),
    )


def bucket_for(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)]


def pack_step(chunks: Sequence[Chunk], limits: Limits, bucket: int) -> np.ndarray:
    ids, positions, token_slots, sizes = [], [], [], []
    for sequence, start, size, _ in chunks:
        sizes.append(size)
        if size == 1:
            ids.append(FROM_DEVICE if sequence.in_flight else sequence.tokens[start])
            positions.append(start)
            token_slots.append(sequence.slot)
        else:
            ids += sequence.tokens[start : start + size]
            positions += range(start, start + size)
            token_slots += [sequence.slot] * size

    by_token, by_slot = _sizes(limits)
    packed = np.zeros(bucket * sum(by_token) + sum(by_slot), np.int32)
    out, rows, tokens = fields(packed, limits), len(chunks), len(ids)
    out.ids[:tokens], out.positions[:tokens] = ids, positions
    out.token_slots[:tokens], out.token_slots[tokens:] = token_slots, limits.padding_slot
    ends = np.arange(1, rows + 1) if tokens == rows else [*accumulate(sizes)]
    out.query_starts[1 : rows + 1], out.query_starts[rows + 1 :] = ends, tokens
    out.context_lengths[:rows] = out.positions[out.query_starts[1 : rows + 1] - 1] + 1
    out.row_slots[:rows] = out.token_slots[out.query_starts[:rows]]
    out.row_slots[rows:] = limits.padding_slot
    longer = (row for row, size in enumerate(sizes) if size > 1)
    out.counts[:] = rows, rows if tokens == rows else next(longer)
    _fill_cache_places(out, chunks, limits)
    if limits.rotary_switch:
        out.long[:tokens] = np.repeat([chunk.sequence.is_long for chunk in chunks], sizes)
    return packed


def _fill_cache_places(out: InputBatch, chunks: Sequence[Chunk], limits: Limits) -> None:
    page_size, tokens = limits.page_size, out.query_starts[-1]
    for table, written in enumerate(out.write_pages):
        found = []
        for sequence, start, size, _ in chunks:
            pages = sequence.pages[table]
            if size == 1:
                found.append(pages[start // page_size])
            else:
                found += [pages[position // page_size] for position in range(start, start + size)]
        written[:tokens], written[tokens:] = found, RESERVED_PAGE
    first = 0
    for row, (sequence, start, size, _) in enumerate(chunks if limits.state_entries else ()):
        assert sequence.state is not None
        out.read_entries[row] = sequence.state.source
        for length, entry in (*sequence.state.snapshots, (start + size, sequence.state.own)):
            out.write_entries[first + length - 1 - start] = entry
        first += size


def pack_pairs(pairs: Sequence[tuple[int, int]], bucket: int, padding: int) -> np.ndarray:
    """Returns [bucket, 2]: a token's index in the step, and its slot or the next token."""
    packed = np.full((bucket, 2), (0, padding), np.int32)
    packed.flat[: 2 * len(pairs)] = [*chain.from_iterable(pairs)]  # NumPy is slow to read tuples
    return packed
