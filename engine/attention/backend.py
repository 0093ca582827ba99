"""What the decoder asks of an attention backend."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int


class AttentionMetadata(NamedTuple):
    """Describes a ragged batch: the tokens of several sequences, concatenated, then padding.

    A row is one sequence's part of the step. A slot is that sequence's index in the page table.
    """

    positions: Int[Array, "tokens"]
    write_pages: Int[Array, "tokens"]  # each token's KV page; the reserved page for padding
    row_count: Int[Array, ""]  # rows that are not padding
    decode_count: Int[Array, ""]  # this many leading rows have one token each
    query_starts: Int[Array, "rows+1"]  # cumulative query lengths; vLLM's `query_start_loc`
    context_lengths: Int[Array, "rows"]  # counting this step's tokens; 0 in padding
    slots: Int[Array, "rows"]
    page_table: Int[Array, "slots pages"]


class Heads(NamedTuple):
    """The attention heads on one device: their counts, size and dtype."""

    query: int
    kv: int
    size: int
    dtype: str


Windows = Collection[int | None]  # the layers' sliding windows; None is full attention


class AttentionBackend(Protocol):
    """A backend lays out the KV cache, writes to it and attends. It is hashable: static in jit."""

    name: ClassVar[str]  # as in --attention-backend

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of one layer's KV cache on one device."""
        ...

    def plan(self, batch: AttentionMetadata, heads: Heads, windows: Windows) -> Any:
        """Compute, once a step, the pytree of metadata that every layer passes to `attend`."""
        ...

    def attend(
        self,
        queries: Float[Array, "tokens heads size"],
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"],
        cache: Array,
        plan: Any,
        window: int | None,
        logit_softcap: float | None,
    ) -> tuple[Float[Array, "tokens heads size"], Array]:
        """Write all keys and values, then attend causally. The queries are already scaled.

        A query attends to the last `window` positions, its own included. With a `logit_softcap`
        of c, each score becomes `c * tanh(score / c)`.

        All writes come first, since a row may read pages that another row writes in this step.
        Whatever lies in the cache beyond a row's context, NaN included, has no effect.
        """
        ...
