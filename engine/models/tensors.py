"""The tensors of a decoder, as checkpoints hold them: the same for every family and every mesh.

They are loaded in weight groups: one for each layer, and one for the embeddings, final norm and LM
head. A layer's mixer and MLP declare their own.
"""

import math
from typing import NamedTuple

from ..architecture import Architecture, LayerKind
from ..specs import Specs
from .decoder import embed_and_head_specs, layer_specs

SCALE = ".scale"  # the suffix that names an int8 matrix's scales, in place of ".weight"


class WeightGroup(NamedTuple):
    """Tensors that are loaded together. Both fields are None for those outside the layers."""

    layer: int | None
    kind: LayerKind | None

    @property
    def name(self) -> str:
        return "ends" if self.layer is None else f"layer_{self.layer}"


def weight_groups(arch: Architecture) -> list[WeightGroup]:
    return [
        WeightGroup(None, None),
        *(WeightGroup(index, kind) for index, kind in enumerate(arch.layers)),
    ]


def count_weights(arch: Architecture, kind: LayerKind | None) -> int:
    """Count those of a layer of this kind, or for `None` those outside the layers."""
    return sum(math.prod(spec.shape) for spec in specs(arch, kind).values())


def specs(arch: Architecture, kind: LayerKind | None, int8: bool = False) -> Specs:
    """List the tensors of a layer of this kind, or for `None` those outside the layers."""
    found = embed_and_head_specs(arch) if kind is None else layer_specs(arch, kind)
    scales = {
        name.removesuffix(".weight") + SCALE: spec._replace(
            axes=spec.axes[:-1], shape=spec.shape[:-1], is_large=False
        )
        for name, spec in found.items()
        if int8 and spec.is_large
    }
    return found | scales
