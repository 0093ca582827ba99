"""The tensors of a decoder, as checkpoints hold them: the same for every family and every mesh.

They are loaded in weight groups: one for each layer, and one for the embeddings, final norm and LM
head. A layer's mixer and MLP declare their own. A head that drafts tokens is a single group.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from ..architecture import Architecture, LayerKind, Methods
from ..architecture.specs import Spec, Specs
from ..layers.quantization.method import Method, Part
from .decoder import embed_and_head_specs, layer_specs
from .heads.head import HeadKind

DRAFT_HEAD = "draft_head"  # the name of a head's weight group


class WeightGroup(NamedTuple):
    """Tensors that are loaded together. Both fields are None for those outside the layers."""

    layer: int | None
    kind: LayerKind | None

    @property
    def name(self) -> str:
        if isinstance(self.kind, HeadKind):
            return DRAFT_HEAD
        return "ends" if self.layer is None else f"layer_{self.layer}"


def weight_groups(arch: Architecture) -> list[WeightGroup]:
    layers = [WeightGroup(index, kind) for index, kind in enumerate(arch.layers)]
    return layers if isinstance(arch.layers[0], HeadKind) else [WeightGroup(None, None), *layers]


def count_weights(arch: Architecture, kind: LayerKind | None) -> int:
    """Count those of a layer of this kind, or for `None` those outside the layers."""
    return sum(math.prod(spec.shape) for spec in specs(arch, kind).values())


def count_stored_bytes(
    arch: Architecture, kind: LayerKind | None, width: int, prefix: str = ""
) -> int:
    """The bytes of the tensors whose names start with `prefix`, if a float takes `width`."""
    return sum(
        math.prod(spec.shape) * (jnp.dtype(dtype).itemsize if dtype else width)
        for name, (spec, dtype, _) in parts(arch, kind).items()
        if name.startswith(prefix)
    )


def specs(arch: Architecture, kind: LayerKind | None) -> Specs:
    """List the tensors of a layer of this kind, or for `None` those outside the layers.

    They are as the layers declare them, before any is quantized.
    """
    if isinstance(kind, HeadKind):
        return kind.specs(arch)
    return embed_and_head_specs(arch) if kind is None else layer_specs(arch, kind)


def methods_of(arch: Architecture, kind: LayerKind | None) -> dict[str, Method]:
    """The method of each module that has one."""
    return dict(arch.methods if kind is None else kind.methods)


def parts(arch: Architecture, kind: LayerKind | None) -> dict[str, Part]:
    """The tensors as they are loaded and converted: `specs`, with quantized matrices in parts."""
    methods, found = methods_of(arch, kind), {}
    for name, spec in specs(arch, kind).items():
        if method := methods.get(module := name.removesuffix(".weight")):
            found |= {f"{module}.{part}": each for part, each in method.parts(spec).items()}
        else:
            found[name] = Part(spec)
    return found


def alignments(arch: Architecture, kind: LayerKind | None, devices: int) -> dict[str, int]:
    """For each axis that is some quantized matrix's inputs, what its shards are a multiple of."""
    tensor_specs, found = specs(arch, kind), {}
    for module, method in methods_of(arch, kind).items():
        spec = tensor_specs[f"{module}.weight"]
        unit = method.alignment(spec.shape[-1], devices)
        found[spec.axes[-1]] = math.lcm(found.get(spec.axes[-1], 1), unit)
    return found


def with_methods(
    arch: Architecture, choose: Callable[[WeightGroup, str, Spec], Method | None]
) -> Architecture:
    """Give each large matrix the method that `choose(group, module, spec)` returns."""

    def chosen(group: WeightGroup) -> Methods:
        large = {
            name.removesuffix(".weight"): spec
            for name, spec in specs(arch, group.kind).items()
            if spec.is_large
        }
        pairs = ((module, choose(group, module, spec)) for module, spec in large.items())
        return tuple((module, method) for module, method in pairs if method)

    found = {group.layer: chosen(group) for group in weight_groups(arch)}
    kinds = (replace(kind, methods=found[index]) for index, kind in enumerate(arch.layers))
    return replace(arch, layers=tuple(kinds), methods=found.get(None, ()))
