"""Builds the decoder's modules on their devices from a checkpoint, one weight group at a time."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

from ...sampling.shapes import Array
from ..architecture import Architecture, LayerKind
from ..config import Numerics
from ..distributed.sharding import (
    SHARDED,
    host_to_device,
    loading_sharding,
    make_divisible,
    partition_spec,
)
from ..layers.quantization import quantize_weights
from ..models.decoder import EmbedAndHead, Layer
from ..models.tensors import SCALE, WeightGroup, specs, weight_groups
from ..specs import Spec

# A reader yields the tensors of a weight group, under the names of `models/tensors.py`.
Reader = Callable[[WeightGroup], Iterable[tuple[str, Any]]]


class FlatModule(NamedTuple):
    """A module as a flat list of arrays, which is far cheaper to pass to a program than a tree."""

    leaves: list[Any]
    structure: Any


class Weights(NamedTuple):
    embed_and_head: FlatModule
    layers: list[FlatModule]

    @property
    def bytes_per_device(self) -> int:
        leaves = (leaf for flat in (self.embed_and_head, *self.layers) for leaf in flat.leaves)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), donate_argnums=0)
def _assemble(
    tensors: dict[str, Array],
    arch: Architecture,
    kind: LayerKind | None,
    numerics: Numerics,
    mesh: Mesh,
) -> Any:
    """Quantize, pad and shard one group's tensors, and build its module from each shard."""

    def build(shards: dict[str, Array]) -> Any:
        if kind is None:
            return EmbedAndHead(shards, arch, numerics)
        return Layer(shards, arch, kind, numerics)

    tensor_specs = specs(arch, kind, numerics.int8)
    if numerics.int8:
        tensors = quantize_group(tensors, tensor_specs)
    axes = {name: tensor_specs[name].axes for name in tensors}
    padded = {name: make_divisible(tensors[name], tensor_specs[name], mesh.size) for name in axes}
    in_specs = ({name: partition_spec(axes[name]) for name in axes},)
    on_each_device = jax.shard_map(
        build, mesh=mesh, in_specs=in_specs, out_specs=SHARDED, check_vma=False
    )
    return on_each_device(padded)


def load_weights(read: Reader, arch: Architecture, numerics: Numerics, mesh: Mesh) -> Weights:
    loaded = []
    for group in tqdm(weight_groups(arch), desc="Loading weights", disable=None, leave=False):
        tensor_specs, tensors = specs(arch, group.kind, numerics.int8), {}
        for name, tensor in read(group):
            if isinstance(tensor, np.ndarray):
                sharding = loading_sharding(mesh, tensor_specs[name])
                # Waiting keeps the host from reading ahead of the transfers.
                tensor = host_to_device(tensor, sharding).block_until_ready()
            tensors[name] = tensor
        with warnings.catch_warnings():  # a tensor that changes its shape or dtype cannot be reused
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            module = _assemble(tensors, arch, group.kind, numerics, mesh)
        loaded.append(FlatModule(*jax.tree.flatten(jax.block_until_ready(module))))
    return Weights(loaded[0], loaded[1:])


def abstract_weights(arch: Architecture, numerics: Numerics, mesh: Mesh) -> Weights:
    """The shapes and shardings that `load_weights` gives, at no cost in memory."""
    sharding = NamedSharding(mesh, SHARDED)

    @functools.cache
    def abstract(kind: LayerKind | None) -> FlatModule:
        stored = {n: jax.ShapeDtypeStruct(s.shape, "float32") for n, s in specs(arch, kind).items()}
        leaves, structure = jax.tree.flatten(
            _assemble.eval_shape(stored, arch, kind, numerics, mesh)
        )
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in leaves]
        return FlatModule(shapes, structure)

    return Weights(abstract(None), [abstract(kind) for kind in arch.layers])


def quantize_group(tensors: dict[str, Array], specs: dict[str, Spec]) -> dict[str, Array]:
    """Quantize each large matrix to int8 with a scale per output channel, unless it already is."""
    tensors = dict(tensors)
    for name, spec in specs.items():
        if name.endswith(".weight") and spec.is_large and tensors[name].dtype != jnp.int8:
            scale = name.removesuffix(".weight") + SCALE
            tensors[name], tensors[scale] = quantize_weights(tensors[name])
    return tensors
