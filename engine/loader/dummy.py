"""Random weights, made on the devices. They are the same on every run and on every mesh."""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from ...sampling.shapes import Array
from ..architecture import Architecture, LayerKind
from ..distributed.sharding import loading_sharding
from ..models.tensors import specs
from .assemble import Reader


def dummy_reader(arch: Architecture, dtype: str, mesh: Mesh) -> Reader:
    return lambda group: _random_group(group.layer or 0, arch, group.kind, dtype, mesh).items()


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _random_group(
    layer: Array, arch: Architecture, kind: LayerKind | None, dtype: str, mesh: Mesh
) -> dict[str, Array]:
    """One weight group's random tensors, scaled so that activations stay near 1."""
    tensors = {}
    for name, spec in specs(arch, kind).items():
        noise = _noise(jnp.uint32(zlib.crc32(name.encode())) + jnp.uint32(layer), spec.shape)
        if len(spec.shape) > 1:
            tensor = (noise * math.sqrt(3 / spec.shape[-1])).astype(dtype)
        else:
            tensor = 0.1 * noise + (1 - arch.norm_offset if name.endswith("norm.weight") else 0)
        tensors[name] = lax.with_sharding_constraint(tensor, loading_sharding(mesh, spec))
    return tensors


def _noise(seed: Array, shape: tuple[int, ...]) -> Array:
    """Uniform noise in [-1, 1). It hashes the index, which compiles far faster than jax.random."""
    bits = seed
    for axis in range(len(shape)):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
        bits = bits + lax.broadcasted_iota(jnp.uint32, shape, axis)
        for _ in range(2):
            bits = (bits ^ (bits >> 16)) * jnp.uint32(0x9E3779B1)
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1
