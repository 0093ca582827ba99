"""A layer's view of its state during one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...sampling.shapes import Array, Float, Int
from ..architecture.state import PagedState
from ..errors import StartupError
from .backend import AttentionBackend, AttentionMetadata


class PagedCache(NamedTuple):
    """One layer's pages, with the backend that lays them out and its plan for this step."""

    backend: AttentionBackend
    state: PagedState
    plan: Any
    arrays: tuple[Array, ...]

    def write(
        self,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
    ) -> "PagedCache":
        """Store this step's keys and values. A latent cache takes no values.

        This comes before `attend`, since a row may read pages that another row writes in the step.
        """
        assert (values is None) == (self.state.latent_size is not None)
        array, plan = self.backend.write(self.arrays[0], keys, values, self.plan, self.state)
        return self._replace(plan=plan, arrays=(array,))

    def attend(
        self, queries: Float[Array, "tokens heads size"], sinks: Float[Array, "heads"] | None = None
    ) -> tuple[Float[Array, "tokens heads value_size"], "PagedCache"]:
        """Attend as `AttentionBackend.attend` describes. It changes nothing in the cache."""
        assert (sinks is not None) == self.state.sinks
        sinks = None if sinks is None else sinks.astype(jnp.float32)
        return self.backend.attend(self.arrays[0], queries, sinks, self.plan, self.state), self


def page_shapes(
    backend: AttentionBackend, pages: int, state: PagedState, dtype: str
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays that hold this many pages of one layer on one device, with pages on axis 0."""
    if state.latent_size is not None and state.latent_size >= state.head_size:
        raise StartupError("latent attention whose keys have no rotary part is not supported")
    return (backend.cache_shape(pages, state, dtype),)


def plan_attention(
    backend: AttentionBackend, batch: AttentionMetadata, state: PagedState, dtype: str
) -> Any:
    """`dtype` is that of the queries."""
    return backend.plan(batch, state, dtype)


class RecurrentMetadata(NamedTuple):
    """Says which entry of a recurrent state each row starts from, and which ones it writes.

    Entry 0 is reserved, and may hold anything. A row's last token always writes an entry. Several
    rows may read one entry, and a row may overwrite the entry that it alone reads, with its last
    token. No other entry is both read and written in a step.
    """

    row_count: Int[Array, ""]  # rows that are not padding
    decode_count: Int[Array, ""]  # this many leading rows have one token each
    query_starts: Int[Array, "rows+1"]  # as in `AttentionMetadata`
    read_entries: Int[Array, "rows"]  # 0 means a state of zeros, as at a sequence's start
    write_entries: Int[Array, "tokens"]  # where the state after each token goes; 0 is nowhere
    draft_count: Int[Array, ""] | None = None  # as in `AttentionMetadata`

    @property
    def first_prefill(self) -> Int[Array, ""]:
        """The rows before this one go through the recurrence a token at a time."""
        if self.draft_count is None:
            return self.decode_count
        return self.decode_count + self.draft_count


class RecurrentCache(NamedTuple):
    """One layer's recurrent state: its declared arrays, each with a leading axis of entries."""

    batch: RecurrentMetadata
    arrays: tuple[Array, ...]
