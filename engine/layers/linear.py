"""The linear layer in plain XLA. Weights have the model's dtype or int8; outputs are float32."""

import jax.numpy as jnp
from flax import nnx

from ...sampling.shapes import Array, Float, Int
from ..config import Numerics
from ..distributed.sharding import all_reduce_max, all_reduce_sum
from ..kernels.matmul import dot, dot_on_cpu
from ..kernels.vnni import has_vnni
from .activation import activate
from .norm import Norm
from .params import Tensors, concat_tensors, optional_param
from .quantization import quantize_activations


def add_residual(residual: Array | None, y: Array) -> Array:
    return y if residual is None else residual + y


class Linear(nnx.Module):
    """One product for all of `names`. With `split_inputs`, devices hold columns and not rows.

    With an `activation`, two names are a gate and what it multiplies.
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
        # Of each row's steps, where tokens are quantised: their offset is multiplied by these.
        rounds_tokens = numerics.platform == "cpu" and self.scale is not None
        self.sums = nnx.Param(self.weight[...].sum(1, jnp.int32)) if rounds_tokens else None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def __call__(
        self,
        x: Float[Array, "rows in"],
        live: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        fine: bool = False,
    ) -> Float[Array, "rows out"]:
        """The norm before the product and the residual after it are here for a kernel to fuse.

        Where inputs are rounded to 8 bits, `fine` gives them 16, at twice the work.
        """
        x = x if norm is None else norm(x, live)
        if self.sums is not None:
            y = self._in_two_terms(x) if fine else self._in_integers(x)
        else:
            dtype, on_cpu = self.numerics.dtype, self.numerics.platform == "cpu"
            # An accelerator widens int8 weights as it reads them.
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

    def _in_integers(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        """A CPU would widen the whole matrix first, so there each token is quantised too."""
        assert self.sums is not None
        # With one scale and integer sums, the number of devices cannot change the result.
        steps, offset, scale = (
            quantize_activations(x, all_reduce_max)
            if self.split_inputs
            else quantize_activations(x)
        )
        if has_vnni():  # the same sums, exactly
            steps, offset = (steps.astype(jnp.int32) + 128).astype(jnp.uint8), offset - 128
        y = dot_on_cpu(steps, self.weight[...]) + offset * self.sums[...]
        return (all_reduce_sum(y) if self.split_inputs else y) * scale

    def _in_two_terms(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        steps, offset, scale = quantize_activations(x)
        rounded = (steps + offset) * scale
        both = self._in_integers(jnp.concatenate([rounded, x - rounded]))
        return both[: len(x)] + both[len(x) :]
