"""Decides a model's backend, dtypes and sizes on its devices, before anything is allocated."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from ..architecture import Architecture
from ..architecture.state import LayerState, PagedState
from ..attention.backend import AttentionBackend
from ..attention.cache import page_shapes
from ..config import EngineConfig, Numerics
from ..distributed.sharding import SHARDED
from ..limits import Limits
from ..loader.assemble import Weights, abstract_weights
from ..loader.checkpoint import Checkpoint
from .backends.backend_selector import ChooseBackend, backend_or_xla, choose_backend
from .cache_layout import CacheLayout, arrange_cache
from .cache_size import CacheCosts
from .memory import choose_limits, choose_page_size, float32_fits, warn_of_reduced_limits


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


def plan_layout(
    config: EngineConfig,
    source: Checkpoint,
    mesh: Mesh,
    free: int,
    choose: ChooseBackend = choose_backend,
    platform: str | None = None,
) -> ModelLayout:
    """Choose the backend, dtypes and limits. Raises `StartupError` if the model cannot fit.

    `free` is the bytes that the engine may fill on one device. `platform` overrides that of the
    mesh, whose devices may only stand in for the real ones.
    """
    arch, platform = source.arch, str(platform or mesh.devices[0].platform)
    page_size = choose_page_size(config, arch, platform)
    wanted, _ = backend_or_xla(config.attention_backend, page_size, platform)
    numerics = _choose_numerics(config, source, mesh, free, wanted, platform)
    backend = choose(config.attention_backend, page_size, arch, numerics, mesh)
    if backend != wanted:  # XLA serves in its place, or an option of the TPU's is off
        numerics = _choose_numerics(config, source, mesh, free, backend, platform)
    layout = _fit_to_memory(config, arch, mesh, free, backend, platform, numerics)
    warn_of_reduced_limits(config, arch, layout.limits)
    return replace(layout, quantization=source.quantization)


def _choose_numerics(
    config: EngineConfig,
    source: Checkpoint,
    mesh: Mesh,
    free: int,
    backend: AttentionBackend,
    platform: str,
) -> Numerics:
    """Use the dtype that was asked for, or else float32 on a CPU that has room, or bfloat16."""
    arch = source.arch
    has_expert_kernel = backend.name == "gpu" or getattr(backend, "expert_tiling", False)
    numerics = replace(
        Numerics(source.dtype or "bfloat16", platform, int8=source.quantization == "int8"),
        kernels=backend.name,
        quantized_kernel=backend.name == "gpu" or getattr(backend, "quantized_kernel", False),
        fp8_cache=config.kv_cache_dtype != "auto",
        expert_kernel=has_expert_kernel and arch.moe is not None,
    )
    if source.dtype or platform != "cpu":
        return numerics
    exact = replace(numerics, dtype="float32")
    if numerics.native and not numerics.int8:
        # `stored_dtype` downloads the weights, so first refuse a model that cannot fit at all.
        _fit_to_memory(config, arch, mesh, free, backend, platform, numerics)
        exact = replace(exact, stored_dtype=source.stored_dtype())
        if exact.stored_dtype == "float16":  # rounding it to bfloat16 would save nothing
            numerics = replace(numerics, stored_dtype="float16")
    weight_bytes = abstract_weights(arch, exact, mesh).bytes_per_device
    return exact if float32_fits(weight_bytes, free, mesh.size) else numerics


def _fit_to_memory(
    config: EngineConfig,
    arch: Architecture,
    mesh: Mesh,
    free: int,
    backend: AttentionBackend,
    platform: str,
    numerics: Numerics,
) -> ModelLayout:
    """Size the KV cache and the buckets around the weights, or raise `DoesNotFitError`."""
    shapes = abstract_weights(arch, numerics, mesh)
    states = arch.states(mesh.size)
    cache = arrange_cache(states)
    costs = _measure(cache, states, backend, numerics, choose_page_size(config, arch, platform))
    limits = choose_limits(
        config,
        arch,
        platform,
        native=numerics.native,
        devices=mesh.size,
        weight_bytes=shapes.bytes_per_device,
        costs=costs,
        free=free,
    )
    return ModelLayout(arch, mesh, numerics, shapes, backend, cache, costs, limits)


def _measure(
    cache: CacheLayout,
    states: list[LayerState],
    backend: AttentionBackend,
    numerics: Numerics,
    page_size: int,
) -> CacheCosts:
    def unit(state: LayerState) -> int:
        return count_bytes(shard_shapes(state, 1, backend, numerics))

    by_pool = Counter[int | None]()
    for state, pool in cache.buffers:
        by_pool[pool] += unit(state)
    entry_bytes = by_pool.pop(None, 0)
    paged = (each for each in states if isinstance(each, PagedState) and each.shared_from is None)
    token_bytes = sum(map(unit, paged)) // page_size
    return CacheCosts(cache.tables, page_size, tuple(by_pool.values()), entry_bytes, token_bytes)


def shard_shapes(
    state: LayerState, count: int, backend: AttentionBackend, numerics: Numerics
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays that hold this many pages or entries of one layer, on one device."""
    if isinstance(state, PagedState):
        return tuple(page_shapes(backend, count, state, numerics.cache_dtype))
    return tuple(jax.ShapeDtypeStruct((count, *each.shape), each.dtype) for each in state.arrays)


def count_bytes(arrays: Any) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(arrays))
