"""The products of a checkpoint's quantized matrices, on an accelerator or in plain XLA."""

from typing import Any

from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import all_reduce_products
from ...kernels.matmul import quantized_dot
from ...kernels.quantized import QuantizedMatrix, dequantize
from ..params import Tensors
from ..quantization.method import is_embedding
from ..quantization.weight_only import join_outputs
from .xla import Linear


def accelerator_kernel(platform: str) -> tuple[Any, dict[str, bool]]:
    """The kernel's module and options. Triton may be missing, and Pallas is slow to load."""
    if platform == "tpu":
        from ...kernels.tpu import quantized_matmul as tpu

        return tpu, {}
    from ...kernels.gpu import quantized_matmul as gpu

    return gpu, {"interpret": platform == "cpu"}


class QuantizedProduct(nnx.Module):
    """The modules in `names` as one matrix, packed for the platform's kernel if `has_kernel`."""

    def __init__(self, tensors: Any, numerics: Numerics, names: tuple[str, ...]) -> None:
        matrix = join_outputs([tensors[f"{name}.weight"].local() for name in names])
        self.numerics, self.outputs = numerics, matrix.outputs
        # Rows cannot be looked up in a kernel's layout.
        self.has_kernel = numerics.quantized_kernel and not is_embedding(names[0])
        if self.has_kernel:
            matrix = accelerator_kernel(numerics.platform)[0].pack(matrix)
        self.matrix = nnx.data(matrix)

    def dense(self, x: Float[Array, "rows in"], expert: Array | None = None) -> Array:
        x = x.astype(self.numerics.dtype)
        if self.has_kernel:
            kernel, options = accelerator_kernel(self.numerics.platform)
            return kernel.matmul(x, self.matrix, **options)
        matrix = self.matrix if expert is None else self.matrix[expert]
        return quantized_dot(x, matrix, self.numerics.platform)

    def ragged(self, x: Float[Array, "rows in"], sizes: Int[Array, "experts"]) -> Array:
        kernel, options = accelerator_kernel(self.numerics.platform)
        return kernel.ragged_dot(x.astype(self.numerics.dtype), self.matrix, sizes, **options)


class QuantizedLinear(Linear):
    def _hold(self, tensors: Tensors, names: tuple[str, ...]) -> None:
        self.product = QuantizedProduct(tensors, self.numerics, names)

    @property
    def outputs(self) -> int:
        return self.product.outputs

    def _product(self, x: Float[Array, "rows in"], high_precision: bool) -> Array:
        y = self.product.dense(x)
        return all_reduce_products(y, self.numerics) if self.split_inputs else y

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        assert isinstance(self.product.matrix, QuantizedMatrix)
        return dequantize(self.product.matrix[rows])
