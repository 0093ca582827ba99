"""The linear layer in plain XLA, and its product for floats. Outputs are float32."""

import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import all_reduce_products
from ...kernels.matmul import dot, dot_on_cpu, invariant_gpu_dot, needs_invariant_kernel
from ..activation import activate
from ..norm import Norm
from ..params import Tensors, concat_tensors, optional_param


def add_residual(residual: Array | None, y: Array) -> Array:
    return y if residual is None else residual + y


class Linear(nnx.Module):
    """The projections in `names`, fused into one matmul. The weight is [outputs, inputs].

    Devices shard the outputs, as in vLLM's `ColumnParallelLinear`. With `split_inputs` they shard
    the inputs and all-reduce the result, as in `RowParallelLinear`. With an `activation`, two
    names are the gate and up projections. Each method has a subclass, with its product.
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
        self.bias = optional_param(tensors, names, "bias")
        self._hold(tensors, names)

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        high_precision: bool = False,
    ) -> Float[Array, "rows out"]:
        """Compute `residual + activation(norm(x) @ weight.T + bias)`.

        The norm and the residual are arguments so that `NativeLinear` can fuse them. Where the
        activations are quantized to 8 bits, `high_precision` gives them 16, at twice the work.
        """
        y = self._product(x if norm is None else norm(x, num_valid), high_precision)
        y = y if self.bias is None else y + self.bias[...]
        return add_residual(
            residual, activate(y, self.activation, self.gated) if self.activation else y
        )

    @property
    def outputs(self) -> int:
        raise NotImplementedError

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        """Rows of this device's weights, in float32."""
        raise NotImplementedError

    def _hold(self, tensors: Tensors, names: tuple[str, ...]) -> None:
        """Fuse the matrices, and keep them as the product wants them."""
        raise NotImplementedError

    def _product(self, x: Float[Array, "rows in"], high_precision: bool) -> Array:
        """Compute `x @ weight.T`, summed over the devices if they split the inputs."""
        raise NotImplementedError


class FloatLinear(Linear):
    def _hold(self, tensors: Tensors, names: tuple[str, ...]) -> None:
        self.weight = nnx.Param(concat_tensors(tensors, names, "weight", self.numerics.dtype))

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def _product(self, x: Float[Array, "rows in"], high_precision: bool) -> Array:
        dtype, on_cpu = self.numerics.dtype, self.numerics.platform == "cpu"
        x, weight = x.astype(dtype), self.weight[...]
        if needs_invariant_kernel(self.numerics):
            y = invariant_gpu_dot(x, weight, self.numerics, transposed=True)
        else:
            y = (dot_on_cpu if on_cpu else dot)(x, weight.astype(dtype))
        return all_reduce_products(y, self.numerics) if self.split_inputs else y

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        return self.weight[...][rows].astype(jnp.float32)
