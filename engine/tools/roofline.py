"""What bounds a step's speed: the bytes that it must read, and its chip's published limits."""

from typing import NamedTuple

from ..architecture import LayerKind
from ..architecture.state import LayerState, PagedState
from ..models.tensors import count_stored_bytes
from ..runner.layout import ModelLayout, count_bytes, shard_shapes


class Peak(NamedTuple):
    """The limits of one JAX device. On a tpu7x that is half a chip."""

    bandwidth: float  # bytes a second
    matmul_rate: float  # operations a second, in dense bfloat16


PUBLISHED = {  # by `device_kind`
    "TPU v4": Peak(1230e9, 275e12),
    **dict.fromkeys(("TPU v5 lite", "TPU v5e"), Peak(819e9, 197e12)),
    **dict.fromkeys(("TPU v5", "TPU v5p"), Peak(2765e9, 459e12)),
    **dict.fromkeys(("TPU v6 lite", "TPU v6e"), Peak(1640e9, 918e12)),
    "TPU7x": Peak(3690e9, 1155e12),
    "NVIDIA A10": Peak(600e9, 125e12),
    "NVIDIA A100-SXM4-40GB": Peak(1555e9, 312e12),
    "NVIDIA A100-SXM4-80GB": Peak(2039e9, 312e12),
    "NVIDIA L4": Peak(300e9, 121e12),
    "NVIDIA L40S": Peak(864e9, 362e12),
    "NVIDIA H100 PCIe": Peak(2000e9, 756e12),
    "NVIDIA H100 80GB HBM3": Peak(3350e9, 989e12),
    "NVIDIA H200": Peak(4800e9, 989e12),
    "NVIDIA B200": Peak(8000e9, 2250e12),
}


def decode_bytes(layout: ModelLayout, rows: int, context: int) -> float:
    """The bytes that one device reads: its weights and the batch's KV cache, each once."""
    arch = layout.arch
    cached = sum(_state_bytes(layout, each, context) for each in arch.states(layout.mesh.size))
    unread = 0.0 if arch.tied_embeddings else _weight_bytes(layout, None, "embedding.")
    unread += sum(_weight_bytes(layout, kind, "per_layer_embedding.") for kind in arch.layers)
    if moe := arch.moe:  # an expert with no token is not read; routing is taken as uniform
        idle = (1 - moe.experts_per_token / moe.experts) ** rows
        unread += idle * sum(_weight_bytes(layout, kind, "expert_") for kind in arch.layers)
    return layout.shapes.bytes_per_device - unread + rows * cached


def all_reduce_bytes(layout: ModelLayout, rows: int) -> float:
    """The bytes that one device sends in a step: two all-reduces a layer, in a ring, in 16 bits."""
    arch, devices = layout.arch, layout.mesh.size
    return 2 * len(arch.layers) * rows * arch.hidden_size * 2 * 2 * (devices - 1) / devices


def _state_bytes(layout: ModelLayout, state: LayerState, context: int) -> float:
    unit = count_bytes(shard_shapes(state, 1, layout.backend, layout.numerics))
    if isinstance(state, PagedState):
        return unit * min(context, state.window or context) / layout.limits.page_size
    return 2 * unit  # a recurrent state is read and written


def _weight_bytes(layout: ModelLayout, kind: LayerKind | None, prefix: str) -> float:
    width = 4 if layout.numerics.weight_dtype == "float32" else 2
    return count_stored_bytes(layout.arch, kind, width, prefix) / layout.mesh.size
