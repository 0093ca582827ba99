"""The sampler's state on the device: each request's options and its token counts."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..bitmask import padded_size
from ..checks import check_token_ids
from ..errors import InvalidRequestError, invalid
from ..params import OPTIONS, SamplingParams, resolve
from ..rows import Encode, PreparedParams, Rows, Vocabulary
from ..shapes import Array, Int


@jax.tree_util.register_static
class VocabSize(int):
    """A static leaf, known while tracing, so that logits of another width can be refused."""


class SamplerState(NamedTuple):
    """An opaque pytree with one slot for each request. Build it with `make_state`."""

    rows: Rows
    counts: Int[Array, "rows vocab"]  # of output tokens
    vocab_size: VocabSize


def flatten_row(row: Rows) -> Int[np.ndarray, "n"]:
    """Packs one request's NumPy leaves into a single array, which takes one transfer."""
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


def stack_rows(rows: Sequence[Rows], vocab_size: int) -> SamplerState:
    tables = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    counts = jnp.zeros((len(rows), padded_size(vocab_size)), jnp.int32)
    return SamplerState(jax.device_put(tables), counts, VocabSize(vocab_size))


def make_state(
    params: Sequence[SamplingParams | None],
    prompts: Sequence[Sequence[int]],
    vocab_size: int,
    *,
    end_token_ids: Collection[int] = (),
    encode: Encode | None = None,
) -> SamplerState:
    """The state that `sample` needs for a batch: one row for each params and prompt.

    `end_token_ids` are held back under `min_tokens`. `encode` turns `bad_words` into token ids.
    """
    if len(params) != len(prompts) or not params:
        message = f"got {len(params)} params for {len(prompts)} prompts; give one for each row"
        raise InvalidRequestError("params", message)
    end_ids = frozenset(check_token_ids("end_token_ids", end_token_ids, vocab_size))
    vocabulary = Vocabulary(vocab_size, vocab_size, end_ids)
    rows = []
    for given, prompt in zip(params, prompts, strict=True):
        options = given or SamplingParams()
        if (options.n or 1) > 1:
            raise invalid("n", " is not a sampler option; add a row for each choice")
        for name, declared in OPTIONS.items():  # accepting these would drop them in silence
            if not declared.in_sampler and getattr(options, name) is not None:
                raise invalid(name, " is not a sampler option; apply it in your loop")
        ids = check_token_ids("prompts", prompt, vocab_size)
        rows.append(PreparedParams(resolve(options), vocabulary, encode).row(ids))
    return stack_rows(rows, vocab_size)
