"""The decoder's building blocks on the native CPU kernels. Each is called as its XLA namesake is.

No sum is ever divided among devices, so a mesh gives the bits that one device gives.
"""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import AXIS, all_gather_columns, all_to_all_rows, heads_per_device
from ..kernels.cpu import ops
from .linear import add_residual
from .norm import Norm
from .params import Tensors, concat_tensors
from .qkv import SplitHeads
from .rotary import CosSin


class NativeNorm(Norm):
    def __call__(self, x: Float[Array, "rows size"], live: Array) -> Float[Array, "rows size"]:
        return ops.normalise(x, live, _weights_of(self))


def _weights_of(norm: Norm | None) -> ops.NormWeights:
    if norm is None:
        return ops.NormWeights()
    return ops.NormWeights(
        norm.weight[...], None if norm.bias is None else norm.bias[...], norm.eps
    )


class NativeLinear(nnx.Module):
    """It may hold a matrix for each expert.

    With `split_inputs` it trades this device's columns for whole rows of some outputs, and gathers
    its inputs and outputs at each call.
    """

    def __init__(
        self,
        tensors: Tensors,
        numerics: Numerics,
        *names: str,
        split_inputs: bool = False,
        activation: str | None = None,
    ) -> None:
        axis, devices = tensors[f"{names[0]}.weight"].ndim - 2, lax.axis_size(AXIS)
        weight = concat_tensors(tensors, names, "weight", numerics.weight_dtype, axis)
        per_output = [
            concat_tensors(tensors, names, part, "float32", axis)
            if f"{names[0]}.{part}" in tensors
            else None
            for part in ("scale", "bias")
        ]
        self.activation, self.gated = activation, activation is not None and len(names) == 2
        self.outputs, self.inputs = weight.shape[axis] // (1 + self.gated), weight.shape[-1]
        self.gathers = split_inputs and devices > 1
        if self.gathers:
            weight = all_to_all_rows(ops.pad_axis(weight, axis, devices))
            per_output = [None if x is None else _own_columns(x) for x in per_output]
        self.own_outputs = weight.shape[axis] // (1 + self.gated)
        self.matrix = nnx.data(ops.pack(weight, *per_output, gated=self.gated))

    def __call__(
        self,
        x: Float[Array, "rows in"],
        live: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        fine: bool = False,
        experts: Int[Array, "rows choices"] | None = None,
    ) -> Float[Array, "rows out"]:
        y = ops.linear(
            all_gather_columns(x) if self.gathers else x,
            live,
            self.matrix,
            self.own_outputs,
            norm=_weights_of(norm),
            activation=self.activation,
            gated=self.gated,
            residual=None if self.gathers else residual,
            experts=experts,
            input_bits=32 if experts is not None else 16 if fine else 8,
        )
        if not self.gathers:
            return y
        return add_residual(residual, all_gather_columns(y)[..., : self.outputs])

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        return ops.lookup(self.matrix, rows, self.inputs)


def _own_columns(x: Array) -> Array:
    devices = lax.axis_size(AXIS)
    return ops.pad_axis(x, -1, devices).reshape(*x.shape[:-1], devices, -1)[
        ..., lax.axis_index(AXIS), :
    ]


class NativeSplitHeads(SplitHeads):
    def __call__(
        self, qkv: Array, live: Array, rotation: CosSin | None
    ) -> tuple[Array, Array, Array]:
        heads = heads_per_device(self.arch, lax.axis_size(AXIS))
        norms = _weights_of(self.query_norm), _weights_of(self.key_norm)
        return ops.split_heads(qkv, live, heads, norms, rotation, self.arch.query_scale)


class NativeSparseMoe(nnx.Module):
    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        assert arch.moe is not None
        self.moe = arch.moe
        self.router = nnx.data(ops.pack(tensors["router.weight"].astype(jnp.float32)))
        self.up = NativeLinear(
            tensors, numerics, "expert_gate", "expert_up", activation=arch.activation
        )
        self.down = NativeLinear(tensors, numerics, "expert_down", split_inputs=True)

    def __call__(
        self, x: Array, live: Array, *, norm: Norm, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        moe, x = self.moe, norm(x, live)
        logits = ops.linear(x, live, self.router, moe.experts)
        shares, chosen = ops.route(logits, live, moe.experts_per_token, moe.normalised)
        outputs = self.down(self.up(x, live, experts=chosen), live, experts=chosen)
        return add_residual(residual, ops.mix(outputs, shares, live))
