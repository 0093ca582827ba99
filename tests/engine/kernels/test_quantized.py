"""The plain XLA product with quantized weights, against NumPy."""

import functools

import jax
import numpy as np
import pytest

from tokenloom.engine.kernels import matmul
from tokenloom.engine.kernels.quantized import WeightFormat, dequantize
from tokenloom.engine.kernels.quantized_check import error_in_tolerances, random_matrix

FORMATS = {
    "fp8-channel": WeightFormat("fp8", None, "bfloat16"),
    "fp8-block": WeightFormat("fp8", 128),
    "int8-zeros": WeightFormat("int8", 64, "float16", has_zeros=True),
    "int4-groups": WeightFormat("int4", 64, "bfloat16"),
    "int4-zeros": WeightFormat("int4", 16, "float16", has_zeros=True),
    "mxfp4": WeightFormat("fp4", 32, "uint8"),
}


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_matrix_is_widened_to_its_exact_weights(form):
    matrix, exact = random_matrix(form, 2, 9, 200)
    np.testing.assert_allclose(jax.jit(dequantize)(matrix), exact, rtol=1e-7)


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_a_product_in_slabs_that_do_not_divide_the_outputs(platform, dtype, monkeypatch):
    for name in "CPU_SLAB", "ACCELERATOR_SLAB":
        monkeypatch.setattr(matmul, name, 3000)
    product = functools.partial(matmul.quantized_dot, platform=platform)
    assert error_in_tolerances(product, FORMATS["int4-zeros"], dtype, 200, 41, [3]) <= 1


def test_a_product_never_holds_the_whole_matrix_widened():
    matrix, _ = random_matrix(FORMATS["int4-groups"], 4096, 1024)
    product = jax.jit(functools.partial(matmul.quantized_dot, platform="cpu"))
    memory = product.lower(np.zeros((4, 1024), np.float32), matrix).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 1024


def test_the_check_finds_a_product_that_ignores_zero_points():
    def faulty(x, matrix):
        return x @ dequantize(type(matrix)(matrix.values, matrix.scales, None, matrix.format)).T

    assert error_in_tolerances(faulty, FORMATS["int4-zeros"], "bfloat16", 64, 8, [3]) > 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [(("nf4",), "nf4"), (("int4", 24), "multiple of 16"), (("fp8", None, "float32", True), "zero")],
)
def test_a_format_that_no_kernel_reads_is_refused_by_name(fields, named):
    with pytest.raises(ValueError, match=named):
        WeightFormat(*fields)
