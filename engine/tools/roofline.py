"""The bytes that a decode step must read, which with the memory's bandwidth bound its speed."""

import math

from ..architecture import LayerKind
from ..models.tensors import specs
from ..runner.layout import Blueprint


def decode_bytes(blueprint: Blueprint, rows: int, context: int) -> float:
    """For one device: its weights, and the rows' keys and values, each read once."""
    arch, limits = blueprint.arch, blueprint.limits
    token_bytes = blueprint.cache_bytes_per_device / len(arch.layers) / (limits.pages + 1)
    token_bytes /= limits.page_size
    cached = sum(min(context, kind.window or context) for kind in arch.layers)
    unread = 0.0 if arch.tied_embeddings else _bytes(blueprint, None, "embedding.")
    if mixture := arch.mixture:  # taking the router to choose evenly
        idle = (1 - mixture.chosen / mixture.experts) ** rows
        unread += idle * sum(_bytes(blueprint, kind, "expert_") for kind in arch.layers)
    return blueprint.shapes.bytes_per_device - unread + rows * cached * token_bytes


def _bytes(blueprint: Blueprint, kind: LayerKind | None, prefix: str) -> float:
    numerics = blueprint.numerics
    width = 1 if numerics.int8 else 4 if numerics.weight_dtype == "float32" else 2
    shapes = [s.shape for name, s in specs(blueprint.arch, kind).items() if name.startswith(prefix)]
    return width * sum(map(math.prod, shapes)) / blueprint.mesh.size
