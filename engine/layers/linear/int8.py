"""The product of `--quantization int8` in plain XLA. On a CPU it rounds the activations too."""

import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...distributed.sharding import all_reduce_max, all_reduce_sum
from ...kernels.matmul import dot_on_cpu
from ...kernels.vnni import has_vnni
from ..params import Tensors, concat_tensors
from ..quantization.int8 import quantize_activations
from .xla import FloatLinear


class Int8Linear(FloatLinear):
    def _hold(self, tensors: Tensors, names: tuple[str, ...]) -> None:
        super()._hold(tensors, names)
        self.scale = nnx.Param(concat_tensors(tensors, names, "scale", "float32"))
        # Row sums of the int8 weights, for the activations' zero-point correction.
        quantizes_inputs = self.numerics.platform == "cpu"
        self.row_sums = nnx.Param(self.weight[...].sum(1, jnp.int32)) if quantizes_inputs else None

    def _product(self, x: Float[Array, "rows in"], high_precision: bool) -> Array:
        if self.row_sums is None:  # an accelerator upcasts the weights as it reads them
            y = super()._product(x, high_precision)
        else:
            y = self._matmul_two_terms(x) if high_precision else self._matmul(x)
        return y * self.scale[...]

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        return super().lookup(rows) * self.scale[...][rows, None]

    def _matmul(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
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

    def _matmul_two_terms(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        """Reach 16 bits by multiplying the rounded input and its rounding error separately."""
        quantized, zero_point, scale = quantize_activations(x)
        rounded = (quantized + zero_point) * scale
        both = self._matmul(jnp.concatenate([rounded, x - rounded]))
        return both[: len(x)] + both[len(x) :]
