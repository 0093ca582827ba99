"""The experts' matrices, and their products on an accelerator or in plain XLA."""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...kernels.matmul import precision_for
from ...kernels.tpu.grouped_matmul import ragged_dot as tiled_ragged_dot
from ..params import Tensors, concat_tensors, optional_param


class ExpertMatrices(nnx.Module):
    """One projection of all experts, stacked as [experts, inputs, outputs].

    With the last two axes the other way round, a TPU would copy the weights at every step.
    """

    def __init__(self, tensors: Tensors, numerics: Numerics, *names: str) -> None:
        self.numerics, self.dtype = numerics, numerics.dtype
        weight = concat_tensors(tensors, names, "weight", self.dtype, 1)
        self.weight = nnx.Param(weight.swapaxes(1, 2))
        self.scale = optional_param(tensors, names, "scale", 1)

    def ragged(
        self, x: Float[Array, "rows in"], experts: Int[Array, "rows"], sizes: Int[Array, "experts"]
    ) -> Float[Array, "rows out"]:
        """Run a grouped matmul. The rows are sorted by expert, and `sizes` counts each one's."""
        x, weight = x.astype(self.dtype), self.weight[...]
        if self.numerics.expert_kernel and self.numerics.platform == "tpu":
            y = tiled_ragged_dot(x, weight, sizes)
        elif self.numerics.expert_kernel:
            from ...kernels.gpu.grouped_matmul import ragged_dot  # Triton may be missing

            y = ragged_dot(x, weight, sizes, interpret=self.numerics.platform == "cpu")
        else:
            y = lax.ragged_dot(x, weight, sizes, precision_for(x), jnp.float32)
        return y if self.scale is None else y * self.scale[...][experts]

    def single(self, x: Float[Array, "rows in"], expert: Array) -> Float[Array, "rows out"]:
        x, weight = x.astype(self.dtype), self.weight[...][expert].astype(self.dtype)
        y = jnp.dot(x, weight, precision=precision_for(x), preferred_element_type=jnp.float32)
        return y if self.scale is None else y * self.scale[...][expert]
