"""What the decoder asks of an attention backend."""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from ..architecture.state import PagedState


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
    # This many rows after the decodes have a few tokens each, such as a token and its drafts. It
    # chooses kernels, so any count gives the same result but for rounding. Without speculation it
    # is None, and those kernels are not compiled.
    draft_count: Int[Array, ""] | None = None


class AttentionBackend(Protocol):
    """A backend lays out the KV cache, writes to it and attends. It is hashable: static in jit."""

    name: ClassVar[str]  # as in --attention-backend

    def cache_shape(self, pages: int, state: PagedState, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """Return the shape and dtype of one layer's KV cache on one device.

        `dtype` is what keys and values are rounded to: the model's own, or FP8.
        """
        ...

    def plan(self, batch: AttentionMetadata, state: PagedState, dtype: str) -> Any:
        """Compute, once a step, the pytree that all layers of this state and page table share.

        `dtype` is that of the queries.
        """
        ...

    def write(
        self,
        cache: Array,
        keys: Float[Array, "tokens kv_heads size"],
        values: Float[Array, "tokens kv_heads size"] | None,
        plan: Any,
        state: PagedState,
    ) -> tuple[Array, Any]:
        """Store a step's tokens. Return the cache, and the plan for this layer to attend with."""
        ...

    def attend(
        self,
        cache: Array,
        queries: Float[Array, "tokens heads size"],
        sinks: Float[Array, "heads"] | None,
        plan: Any,
        state: PagedState,
    ) -> Float[Array, "tokens heads value_size"]:
        """Attend causally to a cache that holds this step's tokens. The queries are already scaled.

        A query attends to the last `window` positions, its own included. With a `logit_softcap`
        of c, each score becomes `c * tanh(score / c)`. Sinks are float32, and are not capped.

        Whatever lies in the cache beyond a row's context, NaN included, has no effect. Nor do the
        pages that lie wholly before the window of the row's first query. Nor does a token, even
        one that is not finite, on the earlier tokens of its row.
        """
        ...
