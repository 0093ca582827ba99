"""Builds the decoder's modules on their devices from a checkpoint, one weight group at a time."""

import functools
import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

from ...sampling.shapes import Array
from ..architecture import Architecture, LayerKind
from ..architecture.specs import Spec
from ..config import Numerics
from ..distributed.sharding import (
    SHARDED,
    host_to_device,
    loading_sharding,
    make_divisible,
    partition_spec,
)
from ..layers.quantization.int8 import Int8
from ..layers.quantization.method import Part
from ..models.decoder import EmbedAndHead, Layer
from ..models.heads.head import HeadKind
from ..models.lora import factor_shards
from ..models.tensors import WeightGroup, alignments, methods_of, parts, specs, weight_groups

# A reader yields the tensors of a weight group, under the names of `models/tensors.py`.
Reader = Callable[[WeightGroup], Iterable[tuple[str, Any]]]


class FlatModule(NamedTuple):
    """A module as a flat list of arrays, which is far cheaper to pass to a program than a tree."""

    leaves: list[Any]
    structure: Any

    @property
    def bytes_per_device(self) -> int:
        shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in self.leaves)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)


class Weights(NamedTuple):
    embed_and_head: FlatModule
    layers: list[FlatModule]

    @property
    def bytes_per_device(self) -> int:
        return sum(flat.bytes_per_device for flat in (self.embed_and_head, *self.layers))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _assemble(
    tensors: dict[str, Array],
    arch: Architecture,
    kind: LayerKind | None,
    numerics: Numerics,
    mesh: Mesh,
) -> Any:
    """Quantize, pad and shard one group's tensors, and build its module from each shard."""

    def build(shards: dict[str, Array]) -> Any:
        shards = _bind(shards, arch, kind) | factor_shards(None, arch, kind, numerics.lora)
        if kind is None:
            return EmbedAndHead(shards, arch, numerics)
        if isinstance(kind, HeadKind):
            return kind.build(shards, arch, numerics)
        return Layer(shards, arch, kind, numerics)

    tensors, declared = _quantize(tensors, arch, kind), parts(arch, kind)
    aligned, padded = alignments(arch, kind, mesh.size), {}
    for name, (spec, _, packing) in declared.items():
        units = aligned | {spec.axes[-1]: aligned.get(spec.axes[-1], packing) // packing}
        padded[name] = make_divisible(tensors[name], spec, mesh.size, units)
    in_specs = ({name: partition_spec(part.spec.axes) for name, part in declared.items()},)
    on_each_device = jax.shard_map(
        build, mesh=mesh, in_specs=in_specs, out_specs=SHARDED, check_vma=False
    )
    return on_each_device(padded)


def _quantize(
    tensors: dict[str, Array], arch: Architecture, kind: LayerKind | None
) -> dict[str, Array]:
    """Quantize each matrix that has a method, unless it was read in that method's parts."""
    tensors = dict(tensors)
    for module, method in methods_of(arch, kind).items():
        if f"{module}.scale" not in tensors:
            rounded = method.quantize(tensors[f"{module}.weight"])
            tensors |= {f"{module}.{part}": tensor for part, tensor in rounded.items()}
    return tensors


def _bind(shards: dict[str, Array], arch: Architecture, kind: LayerKind | None) -> dict[str, Any]:
    """Replace each quantized matrix's parts with what its method hands to the layers."""
    shards, tensor_specs = dict(shards), specs(arch, kind)
    for module, method in methods_of(arch, kind).items():
        spec = tensor_specs[f"{module}.weight"]
        own = {part: shards.pop(f"{module}.{part}") for part in method.parts(spec)}
        shards |= {f"{module}.{part}": bound for part, bound in method.bind(own, spec).items()}
    return shards


def apply_methods(
    tensors: dict[str, Array], arch: Architecture, kind: LayerKind | None
) -> dict[str, Any]:
    """Turn floats into what a group's module is built from, in `shard_map` on one device."""
    return _bind(_quantize(tensors, arch, kind), arch, kind)


def load_weights(read: Reader, arch: Architecture, numerics: Numerics, mesh: Mesh) -> Weights:
    groups = tqdm(weight_groups(arch), desc="Loading weights", disable=None, leave=False)
    ends, *layers = (load_group(read, arch, group, numerics, mesh) for group in groups)
    return Weights(ends, layers)


def load_group(
    read: Reader, arch: Architecture, group: WeightGroup, numerics: Numerics, mesh: Mesh
) -> FlatModule:
    return assemble_group(read_group(read, arch, group, mesh), arch, group.kind, numerics, mesh)


def read_group(
    read: Reader, arch: Architecture, group: WeightGroup, mesh: Mesh
) -> dict[str, Array]:
    """Bring a group's tensors to the devices. No other host takes part."""
    declared, tensors = parts(arch, group.kind), {}
    for name, tensor in read(group):
        if isinstance(tensor, np.ndarray):
            sharding = loading_sharding(mesh, declared[name].spec)
            # Waiting keeps the host from reading ahead of the transfers.
            tensor = host_to_device(tensor, sharding).block_until_ready()
        tensors[name] = tensor
    return tensors


def assemble_group(
    tensors: dict[str, Array],
    arch: Architecture,
    kind: LayerKind | None,
    numerics: Numerics,
    mesh: Mesh,
) -> FlatModule:
    """Build a group's module, in new arrays. Nothing is donated: `tensors` may be a trainer's."""
    module = _assemble(tensors, arch, kind, numerics, mesh)
    return FlatModule(*jax.tree.flatten(jax.block_until_ready(module)))


def precompile_updates(arch: Architecture, numerics: Numerics, mesh: Mesh) -> None:
    """Compile `assemble_group` for weights in float32 and in bfloat16, which trainers hold.

    Loading has compiled it only for the dtypes of the checkpoint.
    """
    # The dtypes of the matrices, and of the norms and biases.
    mixes = ("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")
    for kind, (matrices, vectors) in product(dict.fromkeys([None, *arch.layers]), mixes):
        methods = methods_of(arch, kind).values()
        if any(not isinstance(method, Int8) for method in methods):
            continue  # only a checkpoint in the same format can replace these
        floats = {name: Part(spec) for name, spec in specs(arch, kind).items()}
        for form in [floats, parts(arch, kind)] if methods else [floats]:
            tensors = {
                name: jax.ShapeDtypeStruct(
                    spec.shape,
                    own or _float_dtype(name, spec, matrices, vectors),
                    sharding=loading_sharding(mesh, spec),
                )
                for name, (spec, own, _) in form.items()
            }
            _assemble.lower(tensors, arch, kind, numerics, mesh).compile()


def _float_dtype(name: str, spec: Spec, matrices: str, vectors: str) -> str:
    if name.endswith(".scale"):
        return "float32"
    return matrices if len(spec.shape) > 1 else vectors


def abstract_weights(arch: Architecture, numerics: Numerics, mesh: Mesh) -> Weights:
    """The shapes and shardings that `load_weights` gives, at no cost in memory."""
    abstract = functools.cache(lambda kind: abstract_group(arch, kind, numerics, mesh))
    return Weights(abstract(None), [abstract(kind) for kind in arch.layers])


def abstract_group(
    arch: Architecture, kind: LayerKind | None, numerics: Numerics, mesh: Mesh
) -> FlatModule:
    stored = {n: jax.ShapeDtypeStruct(s.shape, "float32") for n, s in specs(arch, kind).items()}
    leaves, structure = jax.tree.flatten(_assemble.eval_shape(stored, arch, kind, numerics, mesh))
    sharding = NamedSharding(mesh, SHARDED)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in leaves]
    return FlatModule(shapes, structure)
