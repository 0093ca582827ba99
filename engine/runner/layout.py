"""A model's backend, dtypes and sizes on its devices. It holds shapes, and no data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from ...sampling.shapes import Array
from ..architecture import Architecture
from ..architecture.state import LayerState, PagedState
from ..attention.backend import AttentionBackend
from ..attention.cache import page_shapes
from ..config import Numerics
from ..distributed.sharding import SHARDED
from ..limits import Limits
from ..loader.assemble import FlatModule, Weights
from ..models.decoder import EmbedAndHead
from ..models.heads.head import Head
from .cache_layout import CacheLayout
from .cache_size import CacheCosts

Leaves = list[Array]  # a module's weights, flattened


class HeadLayout(NamedTuple):
    """A head that drafts. Its state is the last layer's in the model's `CacheLayout`."""

    arch: Architecture
    taps: tuple[int, ...]  # the model's layers whose inputs it reads
    shapes: FlatModule

    def module(self, weights: Leaves) -> Head:
        return self.shapes.structure.unflatten(weights)


@dataclass(frozen=True)
class ModelLayout:
    arch: Architecture
    mesh: Mesh
    numerics: Numerics
    shapes: Weights  # abstract: shapes and shardings, with no data
    backend: AttentionBackend
    cache: CacheLayout
    costs: CacheCosts
    limits: Limits
    quantization: str | None = None  # the checkpoint's format, or int8
    head: HeadLayout | None = None
    draft: "ModelLayout | None" = None  # the draft model, which has a cache of its own
    has_draft_loop: bool = False  # for a lone request, the draft model decides when to stop

    def embed_and_head(self, weights: Leaves) -> EmbedAndHead:
        return self.shapes.embed_and_head.structure.unflatten(weights)

    @property
    def buffers(self) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
        """The shapes of the cache over all devices, the reserved pages and entry included."""
        limits, sharding = self.limits, NamedSharding(self.mesh, SHARDED)

        def whole(shard: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (self.mesh.size * shard.shape[0], *shard.shape[1:])
            return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding)

        found = []
        for state, pool in self.cache.buffers:
            count = limits.state_entries if pool is None else limits.pool_sizes[pool]
            found.append(
                tuple(map(whole, shard_shapes(state, count + 1, self.backend, self.numerics)))
            )
        return found

    @property
    def cache_bytes_per_device(self) -> int:
        return count_bytes(self.buffers) // self.mesh.size

    @property
    def cache_tokens(self) -> int:
        """How many tokens the pages would hold if no layer had a window."""
        return self.costs.tokens_in(self.limits.pool_sizes)


def shard_shapes(
    state: LayerState, count: int, backend: AttentionBackend, numerics: Numerics
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays that hold this many pages or entries of one layer, on one device."""
    if isinstance(state, PagedState):
        return tuple(page_shapes(backend, count, state, numerics.cache_dtype))
    return tuple(jax.ShapeDtypeStruct((count, *each.shape), each.dtype) for each in state.arrays)


def count_bytes(arrays: Any) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(arrays))
