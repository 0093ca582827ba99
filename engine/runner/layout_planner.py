"""Decides a model's backend, dtypes and sizes on its devices, before anything is allocated."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from jax.sharding import Mesh

from ..architecture import Architecture, LayerKind
from ..architecture.state import LayerState, PagedState
from ..attention.backend import AttentionBackend
from ..config import EngineConfig, Numerics
from ..distributed.sharding import can_shard_over
from ..errors import StartupError
from ..loader.assemble import abstract_weights
from ..loader.checkpoint import Checkpoint
from ..loader.heads import DrafterSource, open_drafter
from ..loader.heads.checkpoint import HeadCheckpoint
from .backends.backend_selector import ChooseBackend, as_invariant, backend_or_xla, choose_backend
from .cache_layout import CacheLayout, arrange_cache
from .cache_size import CacheCosts, join_costs
from .layout import HeadLayout, ModelLayout, count_bytes, shard_shapes
from .memory import choose_limits, choose_page_size, float32_fits, warn_of_reduced_limits


class _Model(NamedTuple):
    """A model, once its kernels and dtypes are chosen."""

    arch: Architecture
    backend: AttentionBackend
    numerics: Numerics
    quantization: str | None = None


def plan_layout(
    config: EngineConfig,
    source: Checkpoint,
    mesh: Mesh,
    free: int,
    choose: ChooseBackend = choose_backend,
    platform: str | None = None,
    drafter: DrafterSource = None,
) -> ModelLayout:
    """Choose the backend, dtypes and limits. Raises `StartupError` if the model cannot fit.

    `free` is the bytes that the engine may fill on one device. `platform` overrides that of the
    mesh, whose devices may only stand in for the real ones. `drafter` is opened if it is not given.
    """
    arch, platform = source.arch, str(platform or mesh.devices[0].platform)
    page_size = choose_page_size(config, arch, platform)
    wanted, _ = backend_or_xla(config.attention_backend, page_size, platform)

    def settle(source: Checkpoint, own: EngineConfig, more: tuple[LayerKind, ...] = ()) -> _Model:
        arch = source.arch
        numerics = _choose_numerics(own, source, mesh, free, wanted, platform)
        tested = replace(arch, layers=arch.layers + more)
        backend = choose(config.attention_backend, page_size, tested, numerics, mesh)
        if backend != wanted:  # XLA serves in its place, or an option of the TPU's is off
            numerics = _choose_numerics(own, source, mesh, free, backend, platform)
        return _Model(arch, as_invariant(backend, numerics), numerics, source.quantization)

    drafter, draft, head = drafter or open_drafter(config, source), None, None
    if isinstance(drafter, HeadCheckpoint):
        kind = drafter.head.arch.layers[0]
        model = settle(source, config, (LayerKind(kind.mixer, kind.mlp),))
        head = HeadLayout(
            drafter.head.arch, drafter.head.taps, drafter.abstract(model.numerics, mesh)
        )
    else:
        model = settle(source, config)
    if isinstance(drafter, Checkpoint):
        if not can_shard_over(drafter.arch, mesh.size):
            raise StartupError(
                f"the draft model's heads do not divide among {mesh.size} devices, as the model's "
                "do; choose another draft model or --tensor-parallel-size"
            )
        draft = settle(drafter, replace(config, max_model_len=None, block_size=page_size))
    layout = _fit_to_memory(config, mesh, free, model, head, draft)
    warn_of_reduced_limits(config, arch, layout.limits)
    return layout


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
        lora=source.lora,
        batch_invariant=config.batch_invariant and backend.name != "cpu",
        fp8_cache=config.kv_cache_dtype != "auto",
        expert_kernel=has_expert_kernel and arch.moe is not None,
    )
    if source.dtype or platform != "cpu":
        return numerics
    exact = replace(numerics, dtype="float32")
    if numerics.native and not numerics.int8:
        # `stored_dtype` downloads the weights, so first refuse a model that cannot fit at all.
        _fit_to_memory(config, mesh, free, _Model(arch, backend, numerics))
        exact = replace(exact, stored_dtype=source.stored_dtype())
        if exact.stored_dtype == "float16":  # rounding it to bfloat16 would save nothing
            numerics = replace(numerics, stored_dtype="float16")
    weight_bytes = abstract_weights(arch, exact, mesh).bytes_per_device
    return exact if float32_fits(weight_bytes, free, mesh.size) else numerics


def _fit_to_memory(
    config: EngineConfig,
    mesh: Mesh,
    free: int,
    model: _Model,
    head: HeadLayout | None = None,
    draft: _Model | None = None,
) -> ModelLayout:
    """Size the KV cache and the buckets around the weights, or raise `DoesNotFitError`.

    A draft model's cache gets room for as many tokens as the model's.
    """
    platform = model.numerics.platform
    page_size = choose_page_size(config, model.arch, platform)
    models = [model, draft] if draft else [model]
    shapes = [abstract_weights(each.arch, each.numerics, mesh) for each in models]
    states = [each.arch.states(mesh.size) for each in models]
    states[0] += head.arch.states(mesh.size) if head else []
    caches = list(map(arrange_cache, states))
    costs = [
        _measure(cache, own, each.backend, each.numerics, page_size)
        for cache, own, each in zip(caches, states, models, strict=True)
    ]
    weights = [*shapes, head.shapes] if head else shapes
    joint = choose_limits(
        config,
        model.arch,
        model.numerics,
        devices=mesh.size,
        weight_bytes=sum(each.bytes_per_device for each in weights),
        costs=join_costs(costs),
        free=free,
        drafter=head.arch if head else draft and draft.arch,
    )
    layouts, pools = [], iter(joint.pool_sizes)
    for each, weight_shapes, cache, own in zip(models, shapes, caches, costs, strict=True):
        limits = replace(
            joint,
            pool_sizes=tuple(next(pools) for _ in own.page_bytes),
            tables=own.tables,
            state_entries=joint.state_entries * bool(own.entry_bytes),
            adapter_slots=each.numerics.lora.slots if each.numerics.lora else 0,
        )
        fixed = each.arch, mesh, each.numerics, weight_shapes, each.backend
        layouts.append(ModelLayout(*fixed, cache, own, limits, each.quantization))
    if draft is None:
        return replace(layouts[0], head=head)
    # A recurrent state's entries depend on a round's length, so that must be known ahead.
    loops = draft.numerics.native and not layouts[1].limits.state_entries
    adapts = config.speculative_config is not None and config.speculative_config.adaptive
    return replace(layouts[0], draft=layouts[1], has_draft_loop=loops and adapts)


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
