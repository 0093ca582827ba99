"""The linear layer on the native CPU kernel, with the interface of the XLA one.

No reduction is split across devices, so any mesh gives the same bits as one device.
"""

from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import AXIS, all_gather_columns, all_to_all_rows
from ...kernels.cpu.call import pad_axis
from ...kernels.cpu.linear import linear, lookup, pack
from ..norm import Norm, norm_weights
from ..params import Tensors, concat_tensors
from .xla import add_residual


class NativeLinear(nnx.Module):
    """A linear layer with one matrix, or with one matrix for each expert.

    With `split_inputs` the weight arrives sharded by input, which would need an all-reduce. It is
    resharded by output on loading, and each call all-gathers its inputs and its outputs.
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
            weight = all_to_all_rows(pad_axis(weight, axis, devices))
            per_output = [None if x is None else _local_columns(x) for x in per_output]
        self.local_outputs = weight.shape[axis] // (1 + self.gated)
        self.matrix = nnx.data(pack(weight, *per_output, gated=self.gated))

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        high_precision: bool = False,
        experts: Int[Array, "rows choices"] | None = None,
    ) -> Float[Array, "rows out"]:
        y = linear(
            all_gather_columns(x) if self.gathers else x,
            num_valid,
            self.matrix,
            self.local_outputs,
            norm=norm_weights(norm),
            activation=self.activation,
            gated=self.gated,
            residual=None if self.gathers else residual,
            experts=experts,
            input_bits=32 if experts is not None else 16 if high_precision else 8,
        )
        if not self.gathers:
            return y
        return add_residual(residual, all_gather_columns(y)[..., : self.outputs])

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        return lookup(self.matrix, rows, self.inputs)


def _local_columns(x: Array) -> Array:
    devices = lax.axis_size(AXIS)
    shards = pad_axis(x, -1, devices).reshape(*x.shape[:-1], devices, -1)
    return shards[..., lax.axis_index(AXIS), :]
