"""The GPU's product with quantized weights, run there or interpreted on a CPU, against NumPy."""

import pytest

from tests.device.test_attention import PLATFORM, needs_triton
from tokenloom.engine.config import Numerics
from tokenloom.engine.kernels.quantized import WeightFormat

# Each has the activations' dtype, its inputs and outputs, and whether it has experts.
CASES = {
    "fp8-channel": (WeightFormat("fp8", None, "bfloat16"), "bfloat16", 1024, 64, False),
    "fp8-block": (WeightFormat("fp8", 128), "float32", 300, 60, True),
    "int8-zeros": (
        WeightFormat("int8", 256, "float16", has_zeros=True),
        "float16",
        384,
        128,
        False,
    ),
    "int4-groups": (WeightFormat("int4", 64, "bfloat16"), "bfloat16", 1024, 20, False),
    "int4-zeros": (WeightFormat("int4", 48, "float16", has_zeros=True), "float32", 250, 64, False),
    "mxfp4": (WeightFormat("fp4", 32, "uint8"), "bfloat16", 192, 128, True),
}


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("name", CASES)
def test_every_tiling_gives_the_product_with_the_exact_weights(name):
    from tokenloom.engine.kernels.gpu.quantized_matmul import error_in_tolerances

    form, dtype, *shape = CASES[name]
    assert error_in_tolerances(Numerics(dtype, PLATFORM), form, *shape) <= 1
