"""Verifies draft tokens: the real sampler draws at each position, for as long as the draft agrees.

A draw's noise depends only on the seed and the position. So each accepted token, and the one after
them, is what `sample` would have drawn a step at a time, under any options.

A slot with k drafts has k + 1 consecutive rows. Row j has the logits that follow its first j
drafts. `drafts[row]` lists those j, and is then padded with `NO_DRAFT`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from .. import bitmask
from ..rows import BadWords, Logprobs, Rows
from ..shapes import Array, Bool, Float, Int
from .masks import advance_bad_words
from .penalties import has_penalty
from .sampler import Sampled, SamplerKernels, choose_for, rows_of
from .state import SamplerState

NO_DRAFT = -1
REJECTED = -3  # in place of a token, in a row that follows a wrong draft; it is no `Failure`


def choose_after(
    drafts: Int[Array, "rows k"],
    logits: Float[Array, "rows tokens"],
    state: SamplerState,
    grammar_bitmask: Int[Array, "rows words"],
    slots: Int[Array, "rows"],
    kernels: SamplerKernels,
) -> Sampled:
    """Draw as if each row's drafts had joined its output. The rows can be sharded."""
    rows = _after(drafts, rows_of(state, slots))
    return _choose(rows, drafts, logits, state, grammar_bitmask, slots, kernels)


def propose(
    drafts: Int[Array, "rows k"],
    logits: Float[Array, "rows tokens"],
    state: SamplerState,
    slots: Int[Array, "rows"],
    kernels: SamplerKernels,
    logprobs: Logprobs = Logprobs.NONE,
) -> Sampled:
    """Draw the next draft from a drafter's logits, with the request's own options and noise."""
    rows = _after(drafts, rows_of(state, slots))
    rows = rows._replace(logprobs=jnp.full_like(rows.logprobs, logprobs))
    no_grammar = jnp.full_like(rows.allowed_mask, bitmask.ALL_ONES)
    return _choose(rows, drafts, logits, state, no_grammar, slots, kernels)


def accept(
    state: SamplerState,
    slots: Int[Array, "rows"],
    drafts: Int[Array, "rows k"],
    drawn: Int[Array, "rows"],
) -> tuple[Int[Array, "rows"], SamplerState]:
    """Mark the draws that follow a wrong draft as `REJECTED`, and advance the state by the rest."""
    count, most = drafts.shape
    drawn_there = drawn[(jnp.arange(count) - _depths(drafts))[:, None] + jnp.arange(most)]
    reached = ((drafts == NO_DRAFT) | (drafts == drawn_there)).all(axis=1)
    tokens = jnp.where(reached, drawn, REJECTED)

    words = _after(drafts, rows_of(state, slots)).bad_words
    last = jnp.where(ends_its_slot(drafts, tokens), slots, len(state.counts))
    armed = state.rows.bad_words.armed.at[last].set(advance_bad_words(words, tokens), mode="drop")
    tables = state.rows._replace(
        position=state.rows.position.at[slots].add(reached.astype(jnp.int32)),
        bad_words=state.rows.bad_words._replace(armed=armed),
    )
    counts = state.counts.at[slots, tokens].add((tokens >= 0).astype(jnp.int32))
    return tokens, state._replace(rows=tables, counts=counts)


def ends_its_slot(drafts: Int[Array, "rows k"], tokens: Int[Array, "rows"]) -> Bool[Array, "rows"]:
    """Which rows hold the last of their slot's new tokens. `tokens` are those from `accept`."""
    reached = tokens != REJECTED
    return reached & ~jnp.roll(reached & (_depths(drafts) > 0), -1)


def _depths(drafts: Int[Array, "rows k"]) -> Int[Array, "rows"]:
    return (drafts != NO_DRAFT).sum(axis=1, dtype=jnp.int32)


def _after(drafts: Int[Array, "rows k"], rows: Rows) -> Rows:
    """Advance the position, which keys the noise and min_tokens, and the bad words' matching."""
    words: BadWords = rows.bad_words
    for column in drafts.T:
        armed = advance_bad_words(words, column)
        words = words._replace(armed=jnp.where(column[:, None] == NO_DRAFT, words.armed, armed))
    return rows._replace(position=rows.position + _depths(drafts), bad_words=words)


def _choose(
    rows: Rows,
    drafts: Int[Array, "rows k"],
    logits: Float[Array, "rows tokens"],
    state: SamplerState,
    grammar_bitmask: Int[Array, "rows words"],
    slots: Int[Array, "rows"],
    kernels: SamplerKernels,
) -> Sampled:
    def penalise_and_mask(raw: Array, counts: Array, slots: Array, *rest: Rows | Array) -> Array:
        def counting_drafts() -> Array:
            own, is_draft = jnp.arange(len(slots)), (drafts != NO_DRAFT).astype(jnp.int32)
            more = counts[slots].at[own[:, None], drafts].add(is_draft)
            return plain(raw, more, own, *rest)

        # A copy of the counts for each row is a pass over the vocabulary, which few steps need.
        needed = (has_penalty(rows) & (_depths(drafts) > 0)).any()
        return lax.cond(needed, counting_drafts, lambda: plain(raw, counts, slots, *rest))

    plain: Callable[..., Array] = kernels.penalise_and_mask
    kernels = kernels._replace(penalise_and_mask=penalise_and_mask)
    return choose_for(rows, logits, state.counts, grammar_bitmask, slots, kernels)
