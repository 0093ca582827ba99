"""The paged attention kernels of attention.h and kv_cache.h."""

from typing import Any

from jax import ShapeDtypeStruct

from ....sampling.shapes import Array, Float
from .call import call, floats


def write_cache(
    cache: Array,
    keys: Float[Array, "tokens kv_heads size"],
    values: Float[Array, "tokens kv_heads size"] | None,
    batch: Any,
    value_size: int,
) -> Array:
    """Implements `AttentionBackend.write`, in place."""
    return call(
        "write_cache",
        ShapeDtypeStruct(cache.shape, cache.dtype),
        *(cache, keys, values, batch.positions, batch.write_pages),
        *(batch.row_count, batch.query_starts),
        aliases={0: 0},
        options=(value_size,),
    )


def attend(
    cache: Array,
    queries: Float[Array, "tokens heads size"],
    sinks: Float[Array, "heads"] | None,
    batch: Any,
    value_size: int,
    window: int | None,
    logit_softcap: float | None,
) -> Float[Array, "tokens heads value_size"]:
    """Implements `AttentionBackend.attend`."""
    (out,) = call(
        "attend",
        [floats(*queries.shape[:2], value_size)],
        *(cache, queries, sinks, batch.positions),
        *(batch.row_count, batch.query_starts, batch.slots, batch.page_table),
        options=(window or 0, logit_softcap or 0),
    )
    return out
