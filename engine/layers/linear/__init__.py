"""Linear layers: one matrix, or one for each expert. A module's method decides its product."""

from itertools import groupby
from typing import Any

import jax.numpy as jnp

from ....sampling.shapes import Array, Float
from ...config import Numerics
from ...kernels.quantized import dequantize
from ..params import Tensors
from ..quantization.method import is_embedding
from ..quantization.weight_only import QuantizedShard
from .composite import JoinedLinear, ReorderedLinear
from .cpu import NativeLinear
from .int8 import Int8Linear
from .lora import AdaptedLinear, LowRank, Projections
from .quantized import QuantizedLinear
from .xla import FloatLinear, Linear

__all__ = ["Linear", "NativeLinear", "dense_weight", "make_linear"]


def make_linear(
    tensors: Tensors,
    numerics: Numerics,
    *names: str,
    split_inputs: bool = False,
    activation: Any = None,
) -> Any:
    """Build the projections in `names` as one layer. `Linear` explains the arguments."""
    lora = LowRank.empty(tensors, numerics, Projections(names), split_inputs)
    if lora is None or is_embedding(names[0]):  # rows are looked up there, and not multiplied
        return _base_linear(tensors, numerics, names, split_inputs, activation)
    return AdaptedLinear(_base_linear(tensors, numerics, names, split_inputs), lora, activation)


def _base_linear(
    tensors: Tensors,
    numerics: Numerics,
    names: tuple[str, ...],
    split_inputs: bool,
    activation: Any = None,
) -> Any:
    """Only neighbours that have the same method share a product."""
    runs = [tuple(run) for _, run in groupby(names, lambda name: _fusion_key(tensors, name))]
    if len(runs) > 1:  # of a gate and an up projection, only the gate is activated
        parts = [
            _base_linear(
                tensors, numerics, run, split_inputs, activation if run == runs[0] else None
            )
            for run in runs
        ]
        return JoinedLinear(parts, gated=activation is not None)
    weight = tensors[f"{names[0]}.weight"]
    if numerics.native:
        build = NativeLinear
    elif isinstance(weight, QuantizedShard):
        build = QuantizedLinear
    else:
        build = Int8Linear if weight.dtype == jnp.int8 else FloatLinear
    linear = build(tensors, numerics, *names, split_inputs=split_inputs, activation=activation)
    if isinstance(weight, QuantizedShard) and weight.order is not None:
        return ReorderedLinear(linear, weight.local_order(), weight.split)
    return linear


def _fusion_key(tensors: Tensors, name: str) -> Any:
    weight = tensors[f"{name}.weight"]
    if not isinstance(weight, QuantizedShard):
        return weight.dtype == jnp.int8
    return weight.matrix.format if weight.order is None else name


def dense_weight(tensors: Tensors, name: str) -> Float[Array, "outputs inputs"]:
    """This device's shard of a matrix in float32, for a layer that cannot use it as it is held."""
    weight = tensors[f"{name}.weight"]
    if isinstance(weight, QuantizedShard):
        widened = dequantize(weight.local())
        if weight.order is None:
            return widened
        assert not weight.split, "a reordered matrix's shard has inputs of other devices"
        return widened[..., jnp.argsort(weight.order)]
    scale = tensors.get(f"{name}.scale")
    return weight.astype(jnp.float32) * (1 if scale is None else scale[..., None])
