"""The linear layer on the native CPU kernel, with the interface of the XLA one.

No reduction is split across devices, so any mesh gives the same bits as one device.
"""

from typing import Any

from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import AXIS, all_gather_columns, all_to_all_rows
from ...kernels.cpu.activation import Activation
from ...kernels.cpu.linear import linear, lookup, pack, pack_quantized
from ...kernels.tiling import pad_axis
from ..norm import Norm, norm_weights
from ..params import Tensors, concat_tensors
from ..quantization.weight_only import QuantizedShard, join_outputs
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
        activation: Activation | None = None,
    ) -> None:
        self.activation, self.gated = activation, activation is not None and len(names) == 2
        self.gathers = split_inputs and lax.axis_size(AXIS) > 1
        weights: list[Any] = [tensors[f"{name}.weight"] for name in names]
        if isinstance(weights[0], QuantizedShard):
            outputs = sum(each.matrix.outputs for each in weights)
            matrix = join_outputs([w.by_output() if self.gathers else w.local() for w in weights])
            local_outputs, self.inputs = matrix.outputs, matrix.inputs
            packed = pack_quantized(
                matrix, self._by_output(tensors, names, "bias"), gated=self.gated
            )
        else:
            weight = concat_tensors(tensors, names, "weight", numerics.weight_dtype, -2)
            outputs, self.inputs = weight.shape[-2:]
            if self.gathers:
                weight = all_to_all_rows(pad_axis(weight, -2, lax.axis_size(AXIS)))
            local_outputs = weight.shape[-2]
            scale, bias = (self._by_output(tensors, names, part) for part in ("scale", "bias"))
            packed = pack(weight, scale, bias, gated=self.gated)
        self.outputs, self.local_outputs = (n // (1 + self.gated) for n in (outputs, local_outputs))
        self.matrix = nnx.data(packed)

    def _by_output(self, tensors: Tensors, names: tuple[str, ...], part: str) -> Array | None:
        """A part with a number for each of this device's outputs, if the modules have it."""
        if f"{names[0]}.{part}" not in tensors:
            return None
        joined = concat_tensors(tensors, names, part, "float32", -1)
        return _local_columns(joined) if self.gathers else joined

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
