"""Lays a step out as one int32 array, padded to a bucket, for a single transfer."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..adapter import NO_ADAPTER
from ..limits import RESERVED_PAGE, Limits
from ..scheduler.chunks import Chunk, Chunks
from ..scheduler.sequence import Sequence as ScheduledSequence

# Stands in for the id of a token that only the device knows: a draft, or one that it just sampled.
FROM_DEVICE = -1
# Stands in for a token's index in the step, where its slot's hidden state was kept from earlier.
HELD = -1

Pairs = Sequence[tuple[int, ...]] | np.ndarray


class InputBatch(NamedTuple):
    """Views into a packed step: NumPy arrays on the host, JAX arrays inside a program."""

    ids: Any  # [tokens], as are the next two
    positions: Any
    token_slots: Any
    write_pages: Any  # [tables, tokens]
    write_entries: Any  # [tokens], or empty for a model with no recurrent state
    long: Any  # [tokens], or empty for a model without LongRoPE
    adapter_slots: Any  # [tokens], or empty with no LoRA
    context_lengths: Any  # [slots], as is the next
    row_slots: Any
    read_entries: Any  # [slots], or empty like `write_entries`
    query_starts: Any  # [slots + 1]
    counts: Any  # [3]: the rows, the leading ones of one token, and the short ones after those
    # The host lays a row out as if its drafts in flight were all accepted. These let the device
    # move it back. They are indexed by slot, and are empty with no speculation.
    unsure: Any  # [slots + 1]: 1 if the row must move back by the drafts that were rejected
    entries: Any  # [slots + 1, max_drafts + 1]: its own entry of recurrent state, and its spares


def fields(packed: Any, limits: Limits) -> InputBatch:
    by_token, by_slot = _sizes(limits)
    tokens = (packed.shape[0] - sum(by_slot)) // sum(by_token)
    views, start = [], 0
    for size in (*(count * tokens for count in by_token), *by_slot):
        views.append(packed[start : start + size])
        start += size
    views[3] = views[3].reshape(len(limits.tables), tokens)
    views[-1] = views[-1].reshape(-1, limits.max_drafts + 1)
    return InputBatch(*views)


def _sizes(limits: Limits) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The leading fields' sizes for each token, and then the others' whole sizes."""
    recurrent, slots = bool(limits.state_entries), limits.max_num_seqs
    unsure = (slots + 1) * bool(limits.max_drafts)
    entries = unsure * (limits.max_drafts + 1) * recurrent
    return (
        (
            1,
            1,
            1,
            len(limits.tables),
            recurrent,
            bool(limits.rotary_switch),
            bool(limits.adapter_slots),
        ),
        (slots, slots, slots * recurrent, slots + 1, 3, unsure, entries),
    )


def bucket_for(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)]


def pack_step(chunks: Iterable[Chunk], limits: Limits, bucket: int) -> np.ndarray:
    by_token, by_slot = _sizes(limits)
    packed = np.zeros(bucket * sum(by_token) + sum(by_slot), np.int32)
    out, chunks = fields(packed, limits), Chunks.of(chunks)
    sequences, starts, sizes = chunks.sequences, chunks.starts, chunks.sizes
    row_of = np.arange(len(sizes)).repeat(sizes)  # for each token
    rows, tokens, ends = len(sizes), len(row_of), sizes.cumsum()
    positions = np.arange(tokens) + (starts + sizes - ends)[row_of]

    out.ids[:tokens] = FROM_DEVICE
    on_host = starts < chunks.known
    for row in on_host.nonzero()[0].tolist():
        sequence, start, size, _ = chunks[row]
        known = sequence.tokens[start : start + size]
        out.ids[ends[row] - size :][: len(known)] = known
    out.positions[:tokens] = positions
    out.token_slots[:tokens], out.token_slots[tokens:] = chunks.slots[row_of], limits.padding_slot
    out.row_slots[:rows], out.row_slots[rows:] = chunks.slots, limits.padding_slot
    out.query_starts[1 : rows + 1], out.query_starts[rows + 1 :] = ends, tokens
    out.context_lengths[:rows] = starts + sizes
    decodes = _leading(sizes == 1)
    others = sizes[decodes:]
    out.counts[:] = rows, decodes, _leading((others > 1) & (others <= limits.max_drafts + 1))
    places = row_of.tolist(), (positions // limits.page_size).tolist()
    for table, written in enumerate(out.write_pages):
        written[:tokens] = [
            sequences[row].pages[table][at] for row, at in zip(*places, strict=True)
        ]
        written[tokens:] = RESERVED_PAGE
    if limits.state_entries:
        _fill_entries(out, chunks)
    if limits.max_drafts:
        _fill_unsure(out, [sequences[row] for row in (~on_host).nonzero()[0].tolist()])
    if limits.rotary_switch:
        out.long[:tokens] = np.repeat([sequence.is_long for sequence in sequences], sizes)
    if limits.adapter_slots:
        out.adapter_slots[:tokens] = np.repeat([each.adapter_slot for each in sequences], sizes)
        out.adapter_slots[tokens:] = NO_ADAPTER
    return packed


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first false one."""
    return (flags.tobytes() + b"\0").index(0)


def _fill_entries(out: InputBatch, chunks: Chunks) -> None:
    first = 0
    for row, (sequence, start, size, _) in enumerate(chunks):
        state = sequence.state
        assert state is not None
        places = {start + size: state.own}  # by the length of the sequence that they stand for
        if state.drafts:  # a draft model computes its step's tokens in several chunks
            lengths = range(sequence.num_computed_tokens, -1, -1)
            places = dict(zip(lengths, [state.own, *state.spares[: state.drafts]], strict=False))
        out.read_entries[row] = places.get(start, state.source)
        for length, entry in (*state.snapshots, *places.items()):
            if start < length <= start + size:
                out.write_entries[first + length - 1 - start] = entry
        first += size


def _fill_unsure(out: InputBatch, sequences: list[ScheduledSequence]) -> None:
    for sequence in sequences:
        if sequence.in_flight > 1:
            out.unsure[sequence.slot] = 1
            if state := sequence.state:
                out.entries[sequence.slot, : 1 + len(state.spares)] = state.own, *state.spares


def with_next_ids(packed: np.ndarray, chunks: Chunks, limits: Limits) -> np.ndarray:
    """Copies a step for a head, which takes at each position the id of the token after it."""
    out = fields(packed := packed.copy(), limits)
    out.ids[:-1] = out.ids[1:]
    lasts = out.query_starts[1 : len(chunks) + 1] - 1
    out.ids[lasts] = FROM_DEVICE
    for row in (chunks.samples == 0).nonzero()[0].tolist():
        sequence, start, size, _ = chunks[row]
        out.ids[lasts[row]] = sequence.tokens[start + size]
    return packed


class StoppingRule(NamedTuple):
    """When a draft model stops drafting for a lone request."""

    most: int
    floor: float  # a draft's chance is this, plus the rest times the draft model's own probability
    enough: float  # it goes on while all its drafts together have at least this chance


def pack_draft_loop(
    passes: Sequence[Chunk], rule: StoppingRule, limits: Limits
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pass has one or two tokens. Returns their steps, their rows to draw, and the rule."""
    bucket, padding = bucket_for(2, limits.token_buckets), limits.padding_slot
    steps = [pack_step([chunk], limits, bucket) for chunk in passes] or [
        pack_step([], limits, bucket)
    ]
    rows = np.stack([pack_pairs([], limits.row_buckets[0], padding, 3)] * limits.max_drafts)
    for depth, chunk in enumerate(passes):
        rows[depth, 0] = chunk.size - 1, chunk.sequence.slot, depth
    steps += steps[-1:] * (limits.max_drafts - len(steps))
    return np.stack(steps), rows, np.array(rule, np.float32).view(np.int32)


def sample_width(limits: Limits) -> int:
    """With speculation, a sampled row also counts its slot's drafts before it and after it."""
    return 4 if limits.max_drafts else 2


def pack_pairs(pairs: Pairs, bucket: int, padding: int, width: int = 2) -> np.ndarray:
    """Returns [bucket, width]. A row starts with an index, and then a slot or the next token."""
    packed = np.zeros((bucket, width), np.int32)
    packed[:, 1] = padding
    if len(pairs):
        packed[: len(pairs)] = np.asarray(pairs)[:, :width]
    return packed


def with_adapter_slots(rows: np.ndarray, slots: Any, limits: Limits) -> np.ndarray:
    """With LoRA, a row for the LM head ends in its adapter's slot."""
    if not limits.adapter_slots:
        return rows
    return np.column_stack([rows, np.broadcast_to(np.int32(slots), len(rows))])
