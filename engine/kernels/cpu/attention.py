"""The paged attention kernel of attention.h."""

from typing import Any

from jax import ShapeDtypeStruct

from ....sampling.shapes import Array, Float
from .call import call, floats


def attend(
    qkv: tuple[Array, Array, Array],
    cache: Array,
    batch: Any,
    window: int | None,
    logit_softcap: float | None,
) -> tuple[Float[Array, "tokens heads size"], Array]:
    """Implements `AttentionBackend.attend`. The cache is written in place."""
    return call(
        "attend",
        (floats(*qkv[0].shape), ShapeDtypeStruct(cache.shape, cache.dtype)),
        *(*qkv, cache, batch.positions, batch.write_pages),
        *(batch.row_count, batch.query_starts, batch.slots, batch.page_table),
        aliases={3: 1},
        options=(window or 0, logit_softcap or 0),
    )
