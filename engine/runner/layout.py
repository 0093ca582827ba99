"""All that is decided about a model on its devices, before any of their memory is used."""

import math
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh, NamedSharding

from ..architecture import Architecture
from ..attention.backend import AttentionBackend
from ..config import EngineConfig, Numerics
from ..distributed.sharding import SHARDED, heads_per_device
from ..limits import Limits
from ..loader.assemble import Weights, abstract_weights
from ..loader.checkpoint import Checkpoint
from .backend_selector import ChooseBackend, backend_named, choose_backend
from .memory import choose_limits, choose_page_size, float32_fits, warn_of_cuts


@dataclass(frozen=True)
class ModelLayout:
    arch: Architecture
    mesh: Mesh
    numerics: Numerics
    shapes: Weights
    backend: AttentionBackend
    limits: Limits

    @property
    def cache(self) -> jax.ShapeDtypeStruct:
        """One layer's, with the reserved page."""
        own = _cache(self.backend, self.limits.num_pages + 1, self.arch, self.numerics, self.mesh)
        shape = (self.mesh.size * own.shape[0], *own.shape[1:])
        return jax.ShapeDtypeStruct(shape, own.dtype, sharding=NamedSharding(self.mesh, SHARDED))

    @property
    def cache_bytes_per_device(self) -> int:
        return _bytes(self.cache) * len(self.arch.layers) // self.mesh.size


def plan_layout(
    config: EngineConfig,
    source: Checkpoint,
    mesh: Mesh,
    free: int,
    choose: ChooseBackend = choose_backend,
    platform: str | None = None,
) -> ModelLayout:
    """`free` is the memory of one device. Raises `StartupError` if the model cannot fit.

    `platform` is for a mesh whose devices only stand in for that kind.
    """
    arch, platform = source.arch, str(platform or mesh.devices[0].platform)
    page_size = choose_page_size(config, arch, platform)

    def laid_out(numerics: Numerics, backend: AttentionBackend) -> ModelLayout:
        shapes = abstract_weights(arch, numerics, mesh)
        limits = choose_limits(
            config,
            arch,
            platform,
            native=numerics.native,
            devices=mesh.size,
            weight_bytes=shapes.bytes_per_device,
            page_bytes=_bytes(_cache(backend, 1, arch, numerics, mesh)) * len(arch.layers),
            free=free,
        )
        return ModelLayout(arch, mesh, numerics, shapes, backend, limits)

    def numerics_for(backend: AttentionBackend) -> Numerics:
        """The `dtype` that was asked for, or else the most exact that suits the device."""
        numerics = replace(
            Numerics(source.dtype or "bfloat16", platform, int8=source.quantization == "int8"),
            native=backend.name == "cpu",
            expert_kernel=backend.name == "gpu" and arch.moe is not None,
        )
        if source.dtype or platform != "cpu":
            return numerics
        exact = replace(numerics, dtype="float32")
        if numerics.native and not numerics.int8:
            laid_out(numerics, backend)  # what cannot fit at all is refused before its download
            exact = replace(exact, stored_dtype=source.stored_dtype())
            if exact.stored_dtype == "float16":  # rounding it to bfloat16 would save nothing
                numerics = replace(numerics, stored_dtype="float16")
        weight_bytes = abstract_weights(arch, exact, mesh).bytes_per_device
        return exact if float32_fits(weight_bytes, free, mesh.size) else numerics

    wanted = backend_named(config.attention_backend, page_size, platform)
    numerics = numerics_for(wanted)
    backend = choose(config.attention_backend, page_size, arch, numerics, mesh)
    layout = laid_out(numerics if backend.name == wanted.name else numerics_for(backend), backend)
    warn_of_cuts(config, arch, layout.limits)
    return layout


def _cache(
    backend: AttentionBackend, pages: int, arch: Architecture, numerics: Numerics, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    _, kv_heads = heads_per_device(arch, mesh.size)
    return backend.cache_shape(pages, kv_heads, arch.head_size, numerics.dtype)


def _bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
