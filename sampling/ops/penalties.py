"""Stages that move logits up or down: the three penalties, and the bias."""

import jax.numpy as jnp
from jax import lax

from .. import bitmask
from ..shapes import Array, Bool, Float, Int
from .state import Rows

SPARSE_CHUNK = 64  # divides the limits on bias entries and bad-word tokens


def has_penalty(rows: Rows) -> Bool[Array, "rows"]:
    return (
        (rows.repetition_penalty != 1)
        | (rows.frequency_penalty != 0)
        | (rows.presence_penalty != 0)
    )


def penalise(
    logits: Float[Array, "rows vocab"], counts: Int[Array, "rows vocab"], rows: Rows
) -> Float[Array, "rows vocab"]:
    """Repetition covers the prompt and the output; frequency and presence, the output only."""
    in_output = counts > 0
    factor = jnp.where(
        in_output | bitmask.unpack(rows.prompt_mask), rows.repetition_penalty[:, None], 1.0
    )
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    frequency, presence = rows.frequency_penalty[:, None], rows.presence_penalty[:, None]
    return logits - frequency * counts - jnp.where(in_output, presence, 0.0)


def add_sparse(
    logits: Float[Array, "rows vocab"],
    ids: Int[Array, "rows limit"],
    values: Float[Array, "rows limit"],
    size: Int[Array, "rows"],
) -> Float[Array, "rows vocab"]:
    """Add `values` at `ids`. Values past a row's `size` are 0, so work stops at the largest."""
    row = jnp.arange(logits.shape[0])[:, None]

    def add_chunk(index: Array, logits: Array) -> Array:
        some_ids, some_values = (
            lax.dynamic_slice_in_dim(array, index * SPARSE_CHUNK, SPARSE_CHUNK, axis=1)
            for array in (ids, values)
        )
        return logits.at[row, some_ids].add(some_values)

    return lax.fori_loop(0, -(-size.max() // SPARSE_CHUNK), add_chunk, logits)
