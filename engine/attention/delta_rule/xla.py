"""The gated delta rule in plain XLA, for TPUs and the XLA backend. It is not a tuned kernel.

Its loops follow the step's real rows, chunks and writes, and touch only the entries that they name.
A decode row takes one step of the recurrence, and a row with drafts one for each token. A prefill
row goes a chunk at a time: the corrections U that a chunk's tokens add to the state S solve the
triangular system

    (I + beta * strictly_lower(decay * K @ K.T)) @ U = beta * (V - decay_from_start * K @ S)

and the outputs, and the state after any token of the chunk, are then products with U.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ....sampling.shapes import Array, Bool, Float, Int
from ..cache import RecurrentCache, RecurrentMetadata
from .backend import DeltaShape, DeltaWeights
from .tokenwise import CHUNK, History, Inputs, gated_norm, prepare, read_history

Matrix = Float[Array, "value_heads key_size columns"]
Carry = tuple[Array, Array]  # the pool of matrices, and the outputs


@dataclass(frozen=True)
class XlaDeltaRule:
    shape: DeltaShape
    dtype: str  # unless it is float32, an accelerator may round the inputs of a chunk's products
    batch_invariant: bool = False

    def __call__(
        self, qkvz: Array, ba: Array, weights: DeltaWeights, cache: RecurrentCache
    ) -> tuple[Array, RecurrentCache]:
        batch, history = cache.batch, read_history(cache)
        inputs = prepare(qkvz, ba, weights, history, self.shape, self.batch_invariant)
        # The last chunk may reach past the last token.
        inputs, entries = jax.tree.map(
            lambda x: jnp.pad(x, [(0, CHUNK)] + [(0, 0)] * (x.ndim - 1)),
            (inputs, batch.write_entries),
        )
        padded = batch._replace(write_entries=entries)
        carry = cache.arrays[1], jnp.zeros_like(inputs.values)
        decodes = padded if batch.draft_count is None else _as_decodes(batch, history)
        carry = lax.fori_loop(0, decodes.decode_count, partial(_decode, inputs, decodes), carry)
        prefill = partial(self._prefill, inputs, padded)
        matrices, out = lax.fori_loop(batch.first_prefill, batch.row_count, prefill, carry)
        windows = _store_windows(cache.arrays[0], qkvz, history, batch.write_entries)
        out = gated_norm(out[: len(qkvz)], qkvz, weights, batch)
        return out, cache._replace(arrays=(windows, matrices))

    def _prefill(self, inputs: Inputs, batch: RecurrentMetadata, row: Array, carry: Carry) -> Carry:
        start, stop = batch.query_starts[row], batch.query_starts[row + 1]
        precision = lax.Precision.HIGHEST if self.dtype == "float32" else None

        def advance(index: Array, carry: tuple[Matrix, Array, Array]) -> tuple[Array, ...]:
            state, pool, out = carry
            first = start + index * CHUNK
            real = first + jnp.arange(CHUNK) < stop
            tokens, entries = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, first, CHUNK), (inputs, batch.write_entries)
            )
            chunk = _Chunk(_with_a_key_for_each_head(tokens), real, state, precision)
            count, writers = _nonzero(jnp.where(real, entries, 0))

            def store(n: Array, pool: Array) -> Array:
                return _write(pool, entries[writers[n]], chunk.state_after(writers[n]))

            # Rows go in order, so a later row overwrites what this one writes past its end.
            out = lax.dynamic_update_slice_in_dim(out, chunk.outputs(), first, 0)
            return chunk.state_after(CHUNK - 1), lax.fori_loop(0, count, store, pool), out

        state = _read(carry[0], batch.read_entries[row])
        return lax.fori_loop(0, -((start - stop) // CHUNK), advance, (state, *carry))[1:]


class _Chunk:
    """Solves for one chunk's corrections. Its arrays are by head, and then by token."""

    def __init__(
        self,
        inputs: Inputs,
        real: Bool[Array, "chunk"],
        state: Matrix,
        precision: lax.PrecisionLike,
    ) -> None:
        self.queries, self.keys, values, betas, log_decays = (x.swapaxes(0, 1) for x in inputs)
        self.state, self.dot = state, partial(jnp.matmul, precision=precision)
        self.sums = jnp.where(real, log_decays, 0).cumsum(axis=1)
        self.from_start = jnp.exp(self.sums)[..., None]
        gaps = self.sums[:, :, None] - self.sums[:, None, :]
        self.decays = jnp.where(jnp.tri(CHUNK, dtype=bool), jnp.exp(gaps), 0)
        # Tokens past the row's end, and those from a NaN on, correct nothing.
        live, betas = (real & ~jnp.isnan(self.sums))[..., None], betas[..., None]
        system = jnp.where(live, betas * self.decays * self.dot(self.keys, self.keys.mT), 0)
        errors = jnp.where(live, betas * (values - self.from_start * self.dot(self.keys, state)), 0)
        self.corrections = self.dot(unit_lower_inverse(system), errors)

    def outputs(self) -> Float[Array, "chunk value_heads columns"]:
        within = self.dot(self.decays * self.dot(self.queries, self.keys.mT), self.corrections)
        return (self.from_start * self.dot(self.queries, self.state) + within).swapaxes(0, 1)

    def state_after(self, token: Array | int) -> Matrix:
        added = self.dot(self.keys.mT, self.decays[:, token, :, None] * self.corrections)
        return self.from_start[:, token, None] * self.state + added


def unit_lower_inverse(lower: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Invert the identity plus the part of `lower` below its diagonal.

    Each round joins pairs of inverted diagonal blocks, which is forward substitution by blocks. A
    power series takes as many products, but its terms grow to 1e17 when a chunk repeats one key.
    """
    size, dot = lower.shape[-1], partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def joining(level: int) -> Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    inverse = jnp.eye(size, dtype=lower.dtype) - joining(0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= dot(dot(inverse, joining(level)), inverse)
    return inverse


def _as_decodes(batch: RecurrentMetadata, history: History) -> RecurrentMetadata:
    """Make each token before the prefills a decode row, which reads what the one before it wrote.

    A token whose state is not wanted passes it on in the entry of its row's last token.
    """
    count, entries = batch.query_starts[batch.first_prefill], batch.write_entries
    writes = jnp.where(entries != 0, entries, entries[batch.query_starts[history.rows + 1] - 1])
    reads = jnp.where(history.offsets == 0, batch.read_entries[history.rows], jnp.roll(writes, 1))
    return RecurrentMetadata(count, count, jnp.arange(len(entries) + 1), reads, writes)


def _decode(inputs: Inputs, batch: RecurrentMetadata, row: Array, carry: Carry) -> Carry:
    """Decode rows come first, so a row's index is also its token's."""
    pool, out = carry
    token = _with_a_key_for_each_head(jax.tree.map(lambda x: x[row][None], inputs))
    query, key, value, beta, log_decay = (x[0] for x in token)
    state = _read(pool, batch.read_entries[row]) * jnp.exp(log_decay)[:, None, None]
    # One sum reads the old state for both. XLA would copy the pool to read it after the write.
    recalled, output = (jnp.stack([key, query])[..., None] * state).sum(axis=2)
    correction = beta[:, None] * (value - recalled)
    output += (query * key).sum(axis=1, keepdims=True) * correction
    state += key[:, :, None] * correction[:, None]
    return _write(pool, batch.write_entries[row], state), _write(out, row, output)


def _with_a_key_for_each_head(x: Inputs) -> Inputs:
    group = x.values.shape[1] // x.keys.shape[1]
    return x._replace(queries=x.queries.repeat(group, axis=1), keys=x.keys.repeat(group, axis=1))


def _store_windows(pool: Array, qkvz: Array, history: History, entries: Array) -> Array:
    (count, writers), (_, length, channels) = _nonzero(entries), pool.shape

    def store(n: Array, pool: Array) -> Array:
        token = writers[n]
        in_step = jnp.minimum(history.offsets[token] + 1, length)
        recent = [qkvz[jnp.maximum(token - back, 0), :channels] for back in reversed(range(length))]
        shifted = jnp.roll(history.windows[history.rows[token]], -in_step, axis=0)
        is_recent = jnp.arange(length)[:, None] >= length - in_step
        return _write(pool, entries[token], jnp.where(is_recent, jnp.stack(recent), shifted))

    return lax.fori_loop(0, count, store, pool)


def _nonzero(x: Int[Array, "n"]) -> tuple[Int[Array, ""], Int[Array, "n"]]:
    """Count the elements that are not zero, and list their indices first."""
    return jnp.count_nonzero(x), jnp.argsort(x == 0)


def _read(pool: Array, entry: Array) -> Array:
    return jnp.where(entry != 0, pool[entry], 0)


def _write(pool: Array, entry: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(pool, value, entry, 0)
