"""What the decoder asks of an attention backend."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int


class AttentionMetadata(NamedTuple):
    """A flat batch: the tokens of several sequences, end to end, then padding."""

    positions: Int[Array, "tokens"]
    write_pages: Int[Array, "tokens"]  # padding writes to the reserved page
    row_count: Int[Array, ""]
    decode_count: Int[Array, ""]  # this many leading rows have one token each
    query_starts: Int[Array, "rows+1"]
    context_lengths: Int[Array, "rows"]  # counting this step's tokens; 0 in padding
    slots: Int[Array, "rows"]
    page_table: Int[Array, "slots pages"]


class Heads(NamedTuple):
    """Those of one device."""

    query: int
    kv: int
    size: int
    dtype: str


Windows = Collection[int | None]


class AttentionBackend(Protocol):
    """A backend owns its cache's shape and its write. It is hashable, and static under jit."""

    name: ClassVar[str]  # as in --attention-backend

    def cache_shape(
        self, pages: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        """One layer's cache on one device."""
        ...

    def plan(self, batch: AttentionMetadata, heads: Heads, windows: Windows) -> Any:
        """Whatever all the layers of a step share, as a pytree. `windows` are those they have."""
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
        """Write all keys and values, then attend causally. Queries come scaled.

        A query sees its last `window` positions, and its scores are `cap * tanh(score / cap)`.
        The order matters: a row may read pages that another row writes in the same step.
        Whatever lies in the cache beyond a row's context, NaN included, has no effect.
        """
        ...
