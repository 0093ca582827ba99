"""Finds where one of the decoder's tensors is in a Hugging Face checkpoint."""

from typing import NamedTuple

import numpy as np

from ..architecture import Architecture
from ..architecture.specs import Specs
from ..models.family import Family, Stored
from ..models.tensors import WeightGroup, specs


class Location(NamedTuple):
    """The stored tensors that make up one of ours, and our part of them."""

    names: list[str]  # one stored tensor, or one for each expert
    shape: tuple[int, ...]  # the stored shape of each of them, but for axes of size 1
    transposed: bool  # its last two axes are stored the other way round
    part: tuple[slice | np.ndarray, ...]  # the index that selects ours, after transposing

    @property
    def viewed_shape(self) -> tuple[int, ...]:
        """That of each stored tensor, after transposing."""
        shape = self.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


def locate(family: Family, arch: Architecture, group: WeightGroup) -> dict[str, list[Location]]:
    """List, for each of a group's tensors, where checkpoints of this family may keep it."""
    tensor_specs = specs(arch, group.kind)
    return {
        name: [
            _locate(family, arch, group, tensor_specs, name, stored)
            for stored in family.spellings(name.split(".")[0])
        ]
        for name in tensor_specs
    }


def _locate(
    family: Family,
    arch: Architecture,
    group: WeightGroup,
    tensor_specs: Specs,
    name: str,
    stored: Stored,
) -> Location:
    module, part = name.split(".")
    spec = tensor_specs[f"{module}.{part}"]
    axis = int(spec.axes[0] == "experts" and tensor_specs[f"{module}.weight"].is_large)  # outputs
    fused = {
        other: tensor_specs[f"{other}.{part}"].shape[axis]
        for other in family.names
        if f"{other}.{part}" in tensor_specs
        and stored.name in (each.name for each in family.spellings(other))
    }
    shape, index = list(spec.shape), list[slice | np.ndarray]([slice(None)] * len(spec.shape))
    shape[axis] = sum(fused.values())
    if group.kind is not None and (len(fused) > 1 or stored.order):
        blocks = stored.blocks(group.kind) if stored.blocks else 1
        start = sum(list(fused.values())[: list(fused).index(module)]) // blocks
        by_block = np.arange(shape[axis]).reshape(blocks, -1)
        outputs = by_block[:, start : start + fused[module] // blocks].reshape(-1)
        index[axis] = outputs[stored.order(group.kind)] if stored.order else outputs
    if group.layer is not None and (along := stored.all_layers_along) is not None:
        index[along] = slice(group.layer * shape[along], (group.layer + 1) * shape[along])
        shape[along] *= len(arch.layers)

    template = stored.name + (stored.suffixes or {}).get(part, f".{part}")
    experts = range(shape[0] if "{expert}" in template else 1)
    if "{expert}" in template:
        del shape[0], index[0]
    if transposed := stored.transposed and spec.is_large:
        shape[-2:] = shape[-1], shape[-2]
    names = [template.format(layer=group.layer, expert=expert) for expert in experts]
    return Location(names, tuple(shape), transposed, tuple(index))
