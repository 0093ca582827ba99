"""The experts' matrices, and their products on an accelerator or in plain XLA."""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import AXIS
from ...kernels.matmul import plain_product, precision_for
from ...kernels.tpu.grouped_matmul import ragged_dot as tiled_ragged_dot
from ..params import Tensors, concat_tensors, optional_param
from ..quantization.weight_only import QuantizedShard
from .lora import LowRank, Product, Projections
from .quantized import QuantizedProduct


class ExpertMatrices(nnx.Module):
    """One projection of all experts, with its bias.

    With `split_inputs` the caller sums the devices' results, so only the first adds the bias.
    """

    def __init__(
        self, tensors: Tensors, numerics: Numerics, *names: str, split_inputs: bool = False
    ) -> None:
        quantized = isinstance(tensors[f"{names[0]}.weight"], QuantizedShard)
        self.product = (QuantizedProduct if quantized else _Stacked)(tensors, numerics, names)
        self.lora = nnx.data(LowRank.empty(tensors, numerics, Projections(names)))
        self.numerics = numerics
        self.scale = optional_param(tensors, names, "scale", 1)  # of `--quantization int8`
        self.bias = optional_param(tensors, names, "bias", 1)
        if self.bias is not None and split_inputs:
            self.bias = nnx.Param(jnp.where(lax.axis_index(AXIS) == 0, self.bias[...], 0))

    @property
    def has_ragged(self) -> bool:
        """Whether `ragged` can be used. If not, `single` must be, one tile of rows at a time."""
        return self.product.has_kernel

    def ragged(
        self,
        x: Float[Array, "rows in"],
        tokens: Int[Array, "rows"],
        experts: Int[Array, "rows"],
        sizes: Int[Array, "experts"],
    ) -> Float[Array, "rows out"]:
        """Run a grouped matmul. The rows are sorted by expert, and `sizes` counts each one's.

        `tokens` says which of the step's tokens each row belongs to.
        """
        y = self._finish(self.product.ragged(x, sizes), experts)
        return self._adapt(x, y, tokens, lambda x, w: _ragged_dot(x, w, sizes, self.numerics))

    def single(
        self, x: Float[Array, "rows in"], tokens: Int[Array, "rows"], expert: Array
    ) -> Float[Array, "rows out"]:
        y = self._finish(self.product.dense(x, expert), expert)
        return self._adapt(x, y, tokens, lambda x, weight: plain_product(x, weight[expert]))

    def _adapt(self, x: Array, y: Array, tokens: Array, product: Product) -> Array:
        if (lora := self.lora) is None or lora.slots is None:
            return y
        return y + lora.term(x, lora.slots[tokens], product)

    def _finish(self, y: Float[Array, "rows out"], experts: Array) -> Float[Array, "rows out"]:
        y = y if self.scale is None else y * self.scale[...][experts]
        return y if self.bias is None else y + self.bias[...][experts]


class _Stacked(nnx.Module):
    """Floats or int8, as [experts, inputs, outputs].

    With the last two axes the other way round, a TPU would copy the weights at every step.
    """

    def __init__(self, tensors: Tensors, numerics: Numerics, names: tuple[str, ...]) -> None:
        self.numerics = numerics
        weight = concat_tensors(tensors, names, "weight", numerics.dtype, 1)
        self.weight = nnx.Param(weight.swapaxes(1, 2))
        # On a CPU or GPU, XLA would expand `ragged_dot` to every row times every expert.
        self.has_kernel = numerics.expert_kernel or numerics.platform == "tpu"

    def ragged(self, x: Float[Array, "rows in"], sizes: Int[Array, "experts"]) -> Array:
        return _ragged_dot(x.astype(self.numerics.dtype), self.weight[...], sizes, self.numerics)

    def dense(self, x: Float[Array, "rows in"], expert: Array) -> Array:
        dtype = self.numerics.dtype
        return plain_product(x.astype(dtype), self.weight[...][expert].astype(dtype))


def _ragged_dot(x: Array, weight: Array, sizes: Int[Array, "experts"], numerics: Numerics) -> Array:
    if not numerics.expert_kernel:
        return lax.ragged_dot(x, weight, sizes, precision_for(x), jnp.float32)
    if numerics.platform == "tpu":
        return tiled_ragged_dot(x, weight, sizes)
    from ...kernels.gpu.grouped_matmul import ragged_dot  # Triton may be missing

    return ragged_dot(x, weight, sizes, interpret=numerics.platform == "cpu")
