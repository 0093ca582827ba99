"""Counts the bytes that a decode step must read. With memory bandwidth, they bound its speed."""

import math

from ..architecture import LayerKind
from ..models.tensors import specs
from ..runner.layout import ModelLayout


def decode_bytes(layout: ModelLayout, rows: int, context: int) -> float:
    """The bytes that one device reads: its weights and the batch's KV cache, each once."""
    arch, limits = layout.arch, layout.limits
    token_bytes = layout.cache_bytes_per_device / len(arch.layers) / (limits.num_pages + 1)
    token_bytes /= limits.page_size
    cached = sum(min(context, kind.window or context) for kind in arch.layers)
    unread = 0.0 if arch.tied_embeddings else _weight_bytes(layout, None, "embedding.")
    if moe := arch.moe:  # an expert with no token is not read; routing is taken as uniform
        idle = (1 - moe.experts_per_token / moe.experts) ** rows
        unread += idle * sum(_weight_bytes(layout, kind, "expert_") for kind in arch.layers)
    return layout.shapes.bytes_per_device - unread + rows * cached * token_bytes


def _weight_bytes(layout: ModelLayout, kind: LayerKind | None, prefix: str) -> float:
    numerics = layout.numerics
    width = 1 if numerics.int8 else 4 if numerics.weight_dtype == "float32" else 2
    shapes = [s.shape for name, s in specs(layout.arch, kind).items() if name.startswith(prefix)]
    return width * sum(map(math.prod, shapes)) / layout.mesh.size
