"""The linear layer in plain XLA. Weights have the model's dtype or int8; outputs are float32."""

import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import all_reduce_max, all_reduce_sum
from ...kernels.matmul import dot, dot_on_cpu
from ...kernels.vnni import has_vnni
from ..activation import activate
from ..norm import Norm
from ..params import Tensors, concat_tensors, optional_param
from ..quantization import quantize_activations


def add_residual(residual: Array | None, y: Array) -> Array:
    return y if residual is None else residual + y


class Linear(nnx.Module):
    """The projections in `names`, fused into one matmul. The weight is [outputs, inputs].

    Devices shard the outputs, as in vLLM's `ColumnParallelLinear`. With `split_inputs` they shard
    the inputs and all-reduce the result, as in `RowParallelLinear`. With an `activation`, two
    names are the gate and up projections.
    """

    def __init__(
        self,
        tensors: Tensors,
        numerics: Numerics,
        *names: str,
        split_inputs: bool = False,
        activation: str | None = None,
    ) -> None:
        self.numerics, self.split_inputs = numerics, split_inputs
        self.activation, self.gated = activation, len(names) == 2
        self.weight = nnx.Param(concat_tensors(tensors, names, "weight", numerics.dtype))
        self.scale = optional_param(tensors, names, "scale")
        self.bias = optional_param(tensors, names, "bias")
        # Row sums of the int8 weights, for the activations' zero-point correction.
        quantizes_inputs = numerics.platform == "cpu" and self.scale is not None
        self.row_sums = nnx.Param(self.weight[...].sum(1, jnp.int32)) if quantizes_inputs else None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        high_precision: bool = False,
    ) -> Float[Array, "rows out"]:
        """Compute `residual + activation(norm(x) @ weight.T * scale + bias)`.

        The norm and the residual are arguments so that `NativeLinear` can fuse them. Where the
        activations are quantized to 8 bits, `high_precision` gives them 16, at twice the work.
        """
        x = x if norm is None else norm(x, num_valid)
        if self.row_sums is not None:
            y = self._int8_matmul_two_terms(x) if high_precision else self._int8_matmul(x)
        else:
            dtype, on_cpu = self.numerics.dtype, self.numerics.platform == "cpu"
            # An accelerator upcasts int8 weights as it reads them.
            y = (dot_on_cpu if on_cpu else dot)(x.astype(dtype), self.weight[...].astype(dtype))
            if self.split_inputs:
                y = all_reduce_sum(y, dtype)
        y = y if self.scale is None else y * self.scale[...]
        y = y if self.bias is None else y + self.bias[...]
        return add_residual(
            residual, activate(y, self.activation, self.gated) if self.activation else y
        )

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        found = self.weight[...][rows].astype(jnp.float32)
        return found if self.scale is None else found * self.scale[...][rows, None]

    def _int8_matmul(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        """Quantize each token to int8 too, since a CPU would otherwise upcast the whole matrix."""
        assert self.row_sums is not None
        # Devices share each token's scale and sum in integers, so any mesh gives the same result.
        quantized, zero_point, scale = (
            quantize_activations(x, all_reduce_max)
            if self.split_inputs
            else quantize_activations(x)
        )
        if has_vnni():  # shift to uint8, which gives exactly the same sums
            quantized, zero_point = (
                (quantized.astype(jnp.int32) + 128).astype(jnp.uint8),
                zero_point - 128,
            )
        y = dot_on_cpu(quantized, self.weight[...]) + zero_point * self.row_sums[...]
        return (all_reduce_sum(y) if self.split_inputs else y) * scale

    def _int8_matmul_two_terms(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        """Reach 16 bits by multiplying the rounded input and its rounding error separately."""
        quantized, zero_point, scale = quantize_activations(x)
        rounded = (quantized + zero_point) * scale
        both = self._int8_matmul(jnp.concatenate([rounded, x - rounded]))
        return both[: len(x)] + both[len(x) :]
