"""The gated delta rule's kernels, in Triton. attention/delta_rule/xla.py gives the algebra.

`solve_chunks` does all that needs no state, for every chunk at once. `prefill_rows` then carries
each row's state through its chunks. A state's columns never mix, so a thread block takes one strip
of them, for one head of one row, and no other block touches that strip of the row's entries.

A parameter whose name starts with `old_` is the memory of the output of that name.
"""

# Triton compiles these bodies, and its types do not describe what it accepts in them.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false

import triton
import triton.language as tl


@triton.jit
def store_windows(
    write_entries: tl.tensor,
    rows: tl.tensor,  # this and the next two are a `History`
    offsets: tl.tensor,
    row_windows: tl.tensor,
    qkvz: tl.tensor,  # [tokens, width]
    old_pool: tl.tensor,
    pool: tl.tensor,  # [entries, length, channels]
    length: tl.constexpr,
    channels: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Store a block of channels of the convolution's last inputs, if this token writes an entry."""
    blocks = (channels + block - 1) // block
    token = (tl.program_id(0) // blocks).to(tl.int64)
    entry = tl.load(write_entries + token).to(tl.int64)
    if entry == 0:
        return
    row, offset = tl.load(rows + token).to(tl.int64), tl.load(offsets + token)
    channel = tl.program_id(0) % blocks * block + tl.arange(0, block)
    inside = channel < channels
    for tap in tl.static_range(length):
        back = length - 1 - tap
        if offset >= back:
            x = tl.load(qkvz + (token - back) * width + channel, inside)
        else:
            kept = row * length + tap + offset + 1
            x = tl.load(row_windows + kept * channels + channel, inside)
        tl.store(pool + (entry * length + tap) * channels + channel, x, inside)


@triton.jit
def decode_rows(
    counts: tl.tensor,  # of the rows before the prefills, and of all rows
    query_starts: tl.tensor,
    read_entries: tl.tensor,
    write_entries: tl.tensor,
    queries: tl.tensor,  # this and the next four are `Inputs`
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    log_decays: tl.tensor,
    old_pool: tl.tensor,
    pool: tl.tensor,  # [entries, heads, key_size, value_size]
    out: tl.tensor,  # [tokens, heads, value_size]
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    key_block: tl.constexpr,
    value_size: tl.constexpr,
    strip: tl.constexpr,
    drafts: tl.constexpr,  # a row may have several tokens
) -> None:
    """Take one step of the recurrence for each of a row's tokens, with the state in registers."""
    row, head, column = _own_strip(heads, value_size, strip)
    if row >= tl.load(counts):
        return
    cells, inside = _cells(head, column, key_size, key_block, value_size)
    entry, entry_size = tl.load(read_entries + row).to(tl.int64), heads * key_size * value_size
    state = tl.where(entry != 0, tl.load(pool + entry * entry_size + cells, inside, 0), 0)
    first, inner = tl.load(query_starts + row).to(tl.int64), tl.arange(0, key_block)[:, None]
    # A constant count of 1 leaves no loop in the compiled kernel.
    for nth in range(tl.load(query_starts + row + 1) - first if drafts else 1):
        token = first + nth
        key_at = (token * key_heads + head // (heads // key_heads)) * key_size + inner
        query = tl.load(queries + key_at, inner < key_size, 0).to(tl.float32)
        key = tl.load(keys + key_at, inner < key_size, 0).to(tl.float32)
        at = token * heads + head
        value = tl.load(values + at * value_size + column, column < value_size, 0).to(tl.float32)

        state *= tl.exp(tl.load(log_decays + at))
        state += key * (tl.load(betas + at) * (value - tl.sum(key * state, axis=0)[None, :]))
        entry = tl.load(write_entries + token).to(tl.int64)
        if entry != 0:
            tl.store(pool + entry * entry_size + cells, state, inside)
        output = tl.sum(query * state, axis=0)[None, :]
        tl.store(out + at * value_size + column, output, column < value_size)


@triton.jit
def solve_chunks(
    chunks: tl.tensor,  # [2, chunks]: each one's first token, and the tokens left in its row
    queries: tl.tensor,
    keys: tl.tensor,
    betas: tl.tensor,
    log_decays: tl.tensor,
    sums: tl.tensor,  # [tokens, heads]: the running sum of `log_decays` within each chunk
    solvers: tl.tensor,  # [tokens, heads, chunk]: turns a chunk's errors into its corrections
    scores: tl.tensor,  # [tokens, heads, chunk]: turns its corrections into its outputs
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    key_block: tl.constexpr,
    chunk: tl.constexpr,
    levels: tl.constexpr,  # log2(chunk)
) -> None:
    """Invert one chunk's triangular system for one head."""
    item, head = chunks + tl.program_id(0) // heads, tl.program_id(0) % heads
    first, left = tl.load(item), tl.load(item + tl.num_programs(0) // heads)
    if left <= 0:
        return
    nth = tl.arange(0, chunk)
    token, real = (first + nth).to(tl.int64), nth < left
    key_head, at = head // (heads // key_heads), token * heads + head
    total = tl.cumsum(tl.load(log_decays + at, real, 0), axis=0)
    tl.store(sums + at, total, real)
    i, j = nth[:, None], nth[None, :]
    decays = tl.where(i >= j, tl.exp(total[:, None] - total[None, :]), 0)

    k = _load_heads(keys, token, real, key_head, key_heads, key_size, key_block)
    q = _load_heads(queries, token, real, key_head, key_heads, key_size, key_block)
    tl.store(scores + at[:, None] * chunk + j, decays * _dot(q, tl.trans(k)), real[:, None])

    beta = tl.load(betas + at, real, 0)
    live = (i > j) & (total <= 0)[:, None]  # a NaN fails the comparison
    system = tl.where(live, beta[:, None] * decays * _dot(k, tl.trans(k)), 0)
    # This is `unit_lower_inverse`, whose products keep float32's precision in any dtype.
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, system, 0)
    for level in range(1, levels):
        joining = tl.where((i ^ j) >> level == 1, system, 0)
        inverse -= _dot(_dot(inverse, joining), inverse)
    tl.store(solvers + at[:, None] * chunk + j, inverse * beta[None, :], real[:, None])


@triton.jit
def prefill_rows(
    counts: tl.tensor,
    query_starts: tl.tensor,
    read_entries: tl.tensor,
    write_entries: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    old_pool: tl.tensor,
    old_out: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    key_block: tl.constexpr,
    value_size: tl.constexpr,
    strip: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Carry a strip of the state through a row's chunks, and store it where a token asks."""
    row, head, column = _own_strip(heads, value_size, strip)
    if (row < tl.load(counts)) | (row >= tl.load(counts + 1)):
        return
    start, stop = tl.load(query_starts + row), tl.load(query_starts + row + 1)
    cells, inside = _cells(head, column, key_size, key_block, value_size)
    entry, entry_size = tl.load(read_entries + row).to(tl.int64), heads * key_size * value_size
    state = tl.where(entry != 0, tl.load(pool + entry * entry_size + cells, inside, 0), 0)
    nth, key_head = tl.arange(0, chunk), head // (heads // key_heads)

    for first in range(start, stop, chunk):
        token, real = (first + nth).to(tl.int64), first + nth < stop
        at, own = token * heads + head, real[:, None] & (column < value_size)
        total = tl.load(sums + at, real, 0)
        from_start = tl.exp(total)[:, None]
        k = _load_heads(keys, token, real, key_head, key_heads, key_size, key_block)
        v = tl.load(values + at[:, None] * value_size + column, own, 0).to(tl.float32)
        errors = v - from_start * _dot(k, state)
        errors = tl.where((total <= 0)[:, None], errors, 0)  # a NaN fails the comparison
        corrections = _dot(_load_heads(solvers, token, real, head, heads, chunk, chunk), errors)

        q = _load_heads(queries, token, real, key_head, key_heads, key_size, key_block)
        output = from_start * _dot(q, state)
        output += _dot(_load_heads(scores, token, real, head, heads, chunk, chunk), corrections)
        tl.store(out + at[:, None] * value_size + column, output, own)

        # The row's last token is stored after the loop.
        snapshots = tl.load(write_entries + token, first + nth < stop - 1, 0) != 0
        for _ in range(tl.sum(snapshots.to(tl.int32))):
            writer = tl.min(tl.where(snapshots, nth, chunk))
            snapshots &= nth != writer
            target = pool + tl.load(write_entries + first + writer).to(tl.int64) * entry_size
            tl.store(target + cells, _state_after(writer, state, k, corrections, total), inside)
        state = _state_after(tl.minimum(stop - first, chunk) - 1, state, k, corrections, total)

    entry = tl.load(write_entries + stop - 1).to(tl.int64)
    tl.store(pool + entry * entry_size + cells, state, inside)


@triton.jit
def _state_after(
    token: tl.tensor, state: tl.tensor, k: tl.tensor, corrections: tl.tensor, total: tl.tensor
) -> tl.tensor:
    nth = tl.arange(0, total.shape[0])
    own_total = tl.sum(tl.where(nth == token, total, 0))
    decays = tl.where(nth <= token, tl.exp(own_total - total), 0)
    return tl.exp(own_total) * state + _dot(tl.trans(k), decays[:, None] * corrections)


@triton.jit
def _own_strip(
    heads: tl.constexpr, value_size: tl.constexpr, strip: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This thread block's row, its head, and its columns as [1, strip]."""
    program, strips = tl.program_id(0), (value_size + strip - 1) // strip
    column = program % strips * strip + tl.arange(0, strip)[None, :]
    return program // strips // heads, program // strips % heads, column


@triton.jit
def _cells(
    head: tl.tensor,
    column: tl.tensor,
    key_size: tl.constexpr,
    key_block: tl.constexpr,
    value_size: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a strip within an entry, and which of them are not padding."""
    inner = tl.arange(0, key_block)[:, None]
    cells = (head * key_size + inner) * value_size + column
    return cells, (inner < key_size) & (column < value_size)


@triton.jit
def _load_heads(
    x: tl.tensor,  # [tokens, heads, size]
    token: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    inner = tl.arange(0, block)[None, :]
    at = (token * heads + head)[:, None] * size + inner
    return tl.load(x + at, real[:, None] & (inner < size), 0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply in the dtype of `a`. For float32, three TF32 products give nearly all its bits."""
    return tl.dot(a, b.to(a.dtype), input_precision="tf32x3")
