"""Stages that rule tokens out: the grammar, allowed ids, min_tokens and bad words."""

import jax.numpy as jnp

from ..rows import BadWords, Rows
from ..shapes import Array, Float, Int
from .blocks import unpack_mask
from .penalties import add_sparse


def permitted_tokens(grammar: Int[Array, "rows words"], rows: Rows) -> Int[Array, "rows words"]:
    """The tokens that the grammar and the allowed ids permit, less stop tokens under min_tokens."""
    # A grammar that permits nothing but stop tokens is complete, and outranks min_tokens.
    can_go_on = (grammar & ~rows.stop_mask).any(axis=-1)
    too_early = (rows.position < rows.first_stop_position) & can_go_on
    held_back = jnp.where(too_early[:, None], rows.stop_mask, 0)
    return grammar & rows.allowed_mask & ~held_back


def keep_permitted(
    logits: Float[Array, "rows vocab"], permitted: Int[Array, "rows words"]
) -> Float[Array, "rows vocab"]:
    return jnp.where(unpack_mask(permitted), logits, -jnp.inf)


def ban_bad_words(
    logits: Float[Array, "rows vocab"], words: BadWords
) -> Float[Array, "rows vocab"]:
    """Drop each token that would complete a bad word."""
    completes = (words.armed & words.is_last) != 0
    return add_sparse(logits, words.tokens, jnp.where(completes, -jnp.inf, 0.0), words.size)


def advance_bad_words(words: BadWords, tokens: Int[Array, "rows"]) -> Int[Array, "rows limit"]:
    """Returns the new `words.armed`, once `tokens` have joined the output."""
    matched = jnp.where(words.tokens == tokens[:, None], words.armed & ~words.is_last, 0)
    return words.is_first | jnp.roll(matched, 1, axis=1)
