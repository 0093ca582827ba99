"""What the sampler keeps on the device for each request. Options are data, never shapes."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..shapes import Array, Float, Int, UInt


class Logprobs(IntEnum):
    NONE = 0
    RAW = 1
    PROCESSED = 2


class BadWords(NamedTuple):
    """Every bad word's tokens, end to end, with the state of a shift-and matcher over them."""

    size: Int[Array, "rows"]
    tokens: Int[Array, "rows limit"]
    is_first: Int[Array, "rows limit"]
    is_last: Int[Array, "rows limit"]
    armed: Int[Array, "rows limit"]  # the output ends with all of this word's earlier tokens


class Rows(NamedTuple):
    """Everything about a request but its token counts. Every leaf has 32-bit elements."""

    position: Int[Array, "rows"]  # of the next token, counting the prompt
    key: UInt[Array, "rows 2"]
    temperature: Float[Array, "rows"]  # 0 is greedy
    top_k: Int[Array, "rows"]  # 0 is off
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    repetition_penalty: Float[Array, "rows"]
    frequency_penalty: Float[Array, "rows"]
    presence_penalty: Float[Array, "rows"]
    prompt_mask: Int[Array, "rows words"]
    bias_size: Int[Array, "rows"]
    bias_ids: Int[Array, "rows limit"]
    bias_values: Float[Array, "rows limit"]
    allowed_mask: Int[Array, "rows words"]
    stop_mask: Int[Array, "rows words"]
    first_stop_position: Int[Array, "rows"]  # the prompt's length plus min_tokens
    bad_words: BadWords
    logprobs: Int[Array, "rows"]  # a `Logprobs`


@jax.tree_util.register_static
class VocabSize(int):
    """Known while tracing, so that logits of another width can be refused."""


class SamplerState(NamedTuple):
    """An opaque pytree with one slot for each request. Build it with `make_state`."""

    rows: Rows
    counts: Int[Array, "rows vocab"]  # of output tokens
    vocab_size: VocabSize


def flatten_row(row: Rows) -> Int[np.ndarray, "n"]:
    """One request's NumPy leaves as a single array, so that it goes up in one transfer."""
    return np.concatenate([leaf.reshape(-1).view(np.int32) for leaf in jax.tree.leaves(row)])


def write_slot(state: SamplerState, slot: Int[Array, ""], flat: Int[Array, "n"]) -> SamplerState:
    """Replace all that a slot holds with a row from `flatten_row`, and zero its counts."""
    tables, structure = jax.tree.flatten(state.rows)
    ends = np.cumsum([table.size // table.shape[0] for table in tables])
    written = [
        table.at[slot].set(lax.bitcast_convert_type(part, table.dtype).reshape(table.shape[1:]))
        for table, part in zip(tables, jnp.split(flat, ends[:-1]), strict=True)
    ]
    return state._replace(rows=structure.unflatten(written), counts=state.counts.at[slot].set(0))


def count_tokens(state: SamplerState, slot: Int[Array, ""], ids: Int[Array, "n"]) -> SamplerState:
    """Add earlier output tokens to a slot's counts. Negative ids are padding."""
    return state._replace(counts=state.counts.at[slot, ids].add((ids >= 0).astype(jnp.int32)))
