"""The sampling step: one pure function over a batch whose rows may all differ."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import bitmask
from ..rows import Logprobs, Rows
from ..shapes import Array, Bool, Float, Int
from .blocks import best, pad_vocab
from .filters import find_cutoff
from .gumbel import draw
from .logprobs import TokenLogprobs, no_logprobs, score
from .masks import advance_bad_words, ban_bad_words, keep_permitted, permitted_tokens
from .penalties import add_sparse, has_penalty, penalise
from .state import SamplerState


class Failure(IntEnum):
    """What a row holds in place of a token when none can be drawn."""

    NO_TOKEN_LEFT = -1
    NON_FINITE_LOGITS = -2


class Sampled(NamedTuple):
    """The logprob fields mean something only in rows that set `top_logprobs`."""

    tokens: Int[Array, "rows"]  # negative: a `Failure`
    logprobs: Float[Array, "rows"]
    top_ids: Int[Array, "rows 20"]  # best first
    top_logprobs: Float[Array, "rows 20"]


class SamplerKernels(NamedTuple):
    """The step's passes over the whole vocabulary, for which a chip may have its own kernels.

    `XLA_KERNELS` defines what each must do.
    """

    penalise_and_mask: Callable[[Array, Array, Array, Rows, Array], Array]
    best: Callable[[Array, Array], tuple[Array, Array, Array]]
    filter_and_draw: Callable[[Array, Array, Array, Rows], tuple[Array, Array]]
    score: Callable[[Array, Array], TokenLogprobs]


@jax.jit
def sample(
    logits: Float[Array, "rows tokens"],
    state: SamplerState,
    grammar_bitmask: Int[Array, "rows words"] | None = None,
    slots: Int[Array, "rows"] | None = None,
) -> tuple[Sampled, SamplerState]:
    """Draw one token for each row, and return the state for the next step.

    `grammar_bitmask` is in xgrammar's layout, and all ones (-1) for a row with no grammar.
    `slots` says which row of the state each row of logits belongs to; by default, the same one.
    """
    _check_shapes(logits, state, grammar_bitmask, slots)
    count = logits.shape[0]
    if slots is None:
        slots = jnp.arange(count)
    if grammar_bitmask is None:
        words = bitmask.grammar_word_count(logits.shape[1])
        grammar_bitmask = jnp.full((count, words), bitmask.ALL_ONES, jnp.int32)
    sampled = choose(logits, state, grammar_bitmask, slots, XLA_KERNELS)
    return sampled, advance(state, slots, sampled.tokens)


def choose(
    logits: Float[Array, "rows tokens"],
    state: SamplerState,
    grammar_bitmask: Int[Array, "rows words"],
    slots: Int[Array, "rows"],
    kernels: SamplerKernels,
) -> Sampled:
    """The half of `sample` that only reads the state, so that it can be sharded by row."""
    return choose_for(rows_of(state, slots), logits, state.counts, grammar_bitmask, slots, kernels)


def rows_of(state: SamplerState, slots: Int[Array, "rows"]) -> Rows:
    return jax.tree.map(lambda table: table[slots], state.rows)


def choose_for(
    rows: Rows,
    logits: Float[Array, "rows tokens"],
    counts: Int[Array, "slots vocab"],
    grammar_bitmask: Int[Array, "rows words"],
    slots: Int[Array, "rows"],
    kernels: SamplerKernels,
) -> Sampled:
    missing_words = bitmask.word_count(logits.shape[1]) - grammar_bitmask.shape[1]
    grammar = jnp.pad(grammar_bitmask, ((0, 0), (0, missing_words)))

    raw = pad_vocab(logits)
    permitted = permitted_tokens(grammar, rows)
    logits = kernels.penalise_and_mask(raw, counts, slots, rows, permitted)
    logits = add_sparse(logits, rows.bias_ids, rows.bias_values, rows.bias_size)
    logits = ban_bad_words(logits, rows.bad_words)

    peak, greedy_tokens, broken = kernels.best(logits, raw)
    failed = broken | ~jnp.isfinite(peak)
    random = (rows.temperature > 0) & ~failed
    drawn, floor = lax.cond(
        random.any(),
        lambda: kernels.filter_and_draw(logits, peak, random, rows),
        lambda: (greedy_tokens, peak),
    )
    tokens = jnp.where(random, drawn, greedy_tokens).astype(jnp.int32)

    def processed_where_asked() -> Array:
        certain = jnp.where(jnp.arange(raw.shape[1]) == tokens[:, None], 0.0, -jnp.inf)
        kept = jnp.where(logits >= floor[:, None], -_gaps(logits, peak, random, rows), -jnp.inf)
        processed = jnp.where(random[:, None], kept, certain)
        return jnp.where((rows.logprobs == Logprobs.PROCESSED)[:, None], processed, raw)

    scores = lax.switch(
        rows.logprobs.max(),
        [
            lambda: no_logprobs(raw.shape[0]),
            lambda: kernels.score(raw, tokens),
            lambda: kernels.score(processed_where_asked(), tokens),
        ],
    )
    cause = jnp.where(broken, int(Failure.NON_FINITE_LOGITS), int(Failure.NO_TOKEN_LEFT))
    tokens = jnp.where(failed, cause, tokens).astype(jnp.int32)
    return Sampled(tokens, *scores)


def _penalise_and_mask(
    raw: Float[Array, "rows vocab"],
    counts: Int[Array, "slots vocab"],
    slots: Int[Array, "rows"],
    rows: Rows,
    permitted: Int[Array, "rows words"],
) -> Float[Array, "rows vocab"]:
    # The mask is inside each branch, where it fuses into the branch's one pass.
    return lax.cond(
        has_penalty(rows).any(),
        lambda: keep_permitted(penalise(raw, counts[slots], rows), permitted),
        lambda: keep_permitted(raw, permitted),
    )


def _best(
    logits: Float[Array, "rows vocab"], raw: Float[Array, "rows vocab"]
) -> tuple[Float[Array, "rows"], Int[Array, "rows"], Bool[Array, "rows"]]:
    """Returns the largest logit, its token, and whether the raw logits have NaN or +inf."""
    # -inf is a caller's own mask. NaN and +inf mean a broken model, even in masked tokens.
    return *best(logits), jnp.where(raw < jnp.inf, 0.0, 1.0).max(axis=-1) > 0


def _filter_and_draw(
    logits: Float[Array, "rows vocab"], peak: Float[Array, "rows"], random: Array, rows: Rows
) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    """Returns the sampled token and the lowest logit that the filters kept, for `random` rows.

    That logit identifies the kept set exactly, whereas a recomputed gap could round differently.
    """
    gaps = _gaps(logits, peak, random, rows)
    top_k, top_p = jnp.where(random, rows.top_k, 0), jnp.where(random, rows.top_p, 1.0)
    kept = gaps <= find_cutoff(gaps, top_k, top_p, rows.min_p)[:, None]
    tokens = draw(jnp.where(kept, -gaps, -jnp.inf), rows.key, rows.position)
    return tokens, jnp.where(kept, logits, jnp.inf).min(axis=-1)


def _gaps(logits: Array, peak: Array, random: Array, rows: Rows) -> Float[Array, "rows vocab"]:
    return (peak[:, None] - logits) / jnp.where(random, rows.temperature, 1.0)[:, None]


XLA_KERNELS = SamplerKernels(_penalise_and_mask, _best, _filter_and_draw, score)


def advance(
    state: SamplerState, slots: Int[Array, "rows"], tokens: Int[Array, "rows"]
) -> SamplerState:
    """The half of `sample` that writes the state: positions, counts and bad-word matching."""
    words = jax.tree.map(lambda table: table[slots], state.rows.bad_words)
    armed = state.rows.bad_words.armed.at[slots].set(advance_bad_words(words, tokens))
    tables = state.rows._replace(
        position=state.rows.position.at[slots].add(1),
        bad_words=state.rows.bad_words._replace(armed=armed),
    )
    counts = state.counts.at[slots, tokens].add((tokens >= 0).astype(jnp.int32))
    return state._replace(rows=tables, counts=counts)


def _check_shapes(
    logits: Array, state: SamplerState, grammar_bitmask: Array | None, slots: Array | None
) -> None:
    rows = state.counts.shape[0] if slots is None else slots.shape[0]
    if logits.shape != (rows, state.vocab_size):
        raise ValueError(f"logits have shape {logits.shape}; expected ({rows}, {state.vocab_size})")
    if grammar_bitmask is not None:
        shape = (rows, bitmask.grammar_word_count(logits.shape[1]))
        if grammar_bitmask.shape != shape or grammar_bitmask.dtype != jnp.int32:
            raise ValueError(
                f"grammar_bitmask is {grammar_bitmask.dtype}{list(grammar_bitmask.shape)}; "
                f"expected int32{list(shape)}"
            )
