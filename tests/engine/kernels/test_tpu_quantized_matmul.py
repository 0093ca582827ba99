"""The TPU's product with quantized weights: interpreted against NumPy, and lowered."""

import jax
import numpy as np
import pytest

from tests.tpu_interpreter import interpreted, standing_in_for
from tokenloom.engine.kernels.quantized import VALUE_DTYPES, QuantizedMatrix, WeightFormat
from tokenloom.engine.kernels.quantized_check import error_in_tolerances, random_matrix
from tokenloom.engine.kernels.tpu import quantized_matmul as kernel

# Each has the activations' dtype, its inputs and outputs, and its rows or each expert's.
CASES = {
    "fp8-channel": (WeightFormat("fp8", None, "bfloat16"), "bfloat16", 512, 64, 3),
    "fp8-block": (WeightFormat("fp8", 128), "float32", 700, 300, [3, 0, 40, 1]),
    "int8-zeros": (WeightFormat("int8", None, "float16", has_zeros=True), "float32", 100, 128, 40),
    "int4-groups": (WeightFormat("int4", 64, "bfloat16"), "float32", 1280, 20, 1),
    "int4-zeros": (WeightFormat("int4", 48, "float16", has_zeros=True), "float32", 700, 64, 5),
    "mxfp4": (WeightFormat("fp4", 32, "uint8"), "bfloat16", 320, 128, [0, 33, 2, 0]),
}


def product(x, matrix, *sizes):
    return (kernel.ragged_dot if sizes else kernel.matmul)(x, kernel.pack(matrix), *sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_small_tiles_give_the_product_with_the_exact_weights(name, monkeypatch):
    for limit, size in {"ROWS": 32, "INPUTS": 640, "OUTPUTS": 256}.items():
        monkeypatch.setattr(kernel, f"MAX_TILE_{limit}", size)
    *arguments, rows = CASES[name]
    with interpreted():
        assert error_in_tolerances(product, *arguments, [rows]) <= 1


@pytest.mark.slow
def test_float16_scales_may_be_denormal_or_negative():
    matrix, exact = random_matrix(WeightFormat("int4", 128, "float16"), 8, 128)
    scales = np.float16([[6e-8], [-6e-8], [6e-5], [6.2e-5], [0], [-3], [65504], [1]])
    exact = exact / matrix.scales * scales
    with interpreted():
        x, rescaled = np.eye(128, dtype="f"), (matrix.values, scales, None, matrix.format)
        np.testing.assert_allclose(jax.jit(product)(x, QuantizedMatrix(*rescaled)).T, exact, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_real_shapes_lower_and_stay_at_their_stored_size(name):
    form, *_, rows = CASES[name]
    experts, inputs, outputs = (32,) * isinstance(rows, list), 7168, 5760
    groups = *experts, outputs, form.groups(inputs)
    matrix = QuantizedMatrix(
        jax.ShapeDtypeStruct((*groups[:-1], inputs * form.bits // 8), VALUE_DTYPES[form.kind]),
        jax.ShapeDtypeStruct(groups, form.scale_dtype),
        jax.ShapeDtypeStruct(groups, "int8") if form.has_zeros else None,
        form,
    )
    packed = jax.eval_shape(kernel.pack, matrix)
    stored, held = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(m)) for m in (matrix, packed)
    )
    assert held < 1.01 * stored
    sizes = [np.zeros(experts, np.int32)] * len(experts)
    x = jax.ShapeDtypeStruct((2048 if form.bits == 4 else 8, inputs), "bfloat16")
    with standing_in_for("v5e"):
        traced = jax.jit(kernel.ragged_dot if experts else kernel.matmul).trace(x, packed, *sizes)
        assert "quantized_matmul" in traced.lower(lowering_platforms=("tpu",)).as_text()
