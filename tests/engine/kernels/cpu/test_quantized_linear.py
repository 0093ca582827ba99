import functools

import jax
import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal, normed
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu import build
from tokenloom.engine.kernels.cpu import linear as kernel
from tokenloom.engine.kernels.cpu.rowwise import NormWeights
from tokenloom.engine.kernels.quantized import WeightFormat
from tokenloom.engine.kernels.quantized_check import random_matrix

pytestmark = needs_cpu_kernels

# Each has its outputs and inputs. Many end in a short group, or in part of a line.
CASES = {
    "fp8-channel": (WeightFormat("fp8", None, "bfloat16"), 33, 333),
    "fp8-block": (WeightFormat("fp8", 128), 130, 300),
    "int8-channel": (WeightFormat("int8"), 1, 1),
    "int8-zeros": (WeightFormat("int8", 256, "float16", has_zeros=True), 20, 530),
    "int4-groups": (WeightFormat("int4", 64, "bfloat16"), 64, 192),
    "int4-zeros": (WeightFormat("int4", 48, "float16", has_zeros=True), 70, 106),
    "mxfp4": (WeightFormat("fp4", 32, "uint8"), 37, 96),
}
each_case = pytest.mark.parametrize(("form", "outputs", "inputs"), CASES.values(), ids=CASES)
pack = jax.jit(kernel.pack_quantized, static_argnames="gated")
linear = jax.jit(kernel.linear, static_argnums=3)


@each_case
def test_a_row_has_the_same_bits_among_any_rows_and_on_any_threads(form, outputs, inputs):
    x, (matrix, exact) = normal(0, 256, inputs) + 0.5, random_matrix(form, outputs, inputs)
    product = functools.partial(linear, matrix=pack(matrix), outputs=outputs)
    whole = np.asarray(product(x, 256))
    np.testing.assert_allclose(whole, x @ exact.T, atol=2e-5)
    for live in *range(15), 25, 100:
        build.load().tokenloom_set_threads(1 + live % 3)
        moved = np.roll(x, -live, axis=0)
        moved[live:] = np.nan
        np.testing.assert_array_equal(product(moved, live)[:live], np.roll(whole, -live, 0)[:live])

    x[1, -1], x[3, 0] = np.nan, np.inf
    found = np.asarray(product(x, 5))[:5]
    assert not np.isfinite(found[1::2]).any()
    np.testing.assert_array_equal(found[::2], whole[:5:2])


@each_case
def test_every_weight_is_read_back_by_a_product_and_by_a_lookup(form, outputs, inputs):
    """The tolerance is relative, so this also checks the denormal values of FP8."""
    matrix, exact = random_matrix(form, outputs, inputs)
    found = linear(np.eye(inputs, dtype=np.float32), inputs, pack(matrix), outputs)
    np.testing.assert_allclose(found.T, exact, rtol=1e-7)
    ids = np.arange(outputs)[::-1]
    found = jax.jit(kernel.lookup, static_argnums=2)(pack(matrix), ids, inputs)
    np.testing.assert_allclose(found, exact[ids], rtol=1e-7)


@pytest.mark.parametrize("name", ["int4-zeros", "mxfp4"])
def test_experts_with_their_norm_bias_gate_and_residual(name):
    form, outputs, inputs = CASES[name]
    (matrix, exact), bias = random_matrix(form, 6, 2 * outputs, inputs), normal(1, 6, 2 * outputs)
    x, residual = normal(0, 70, inputs), normal(2, 70, 3, outputs)
    experts = np.random.default_rng(0).choice([0, 1, 1, 1, 1, 3, 5], (70, 3)).astype(np.int32)
    norm = NormWeights(normal(3, inputs), None, 0.1)

    @jax.jit
    def fused(live, packed):
        options = {"activation": "silu", "gated": True, "residual": residual, "experts": experts}
        return kernel.linear(x, live, packed, outputs, norm=norm, **options)

    y = (exact[experts] @ normed(x, *norm[:3])[:, None, :, None])[..., 0] + bias[experts]
    gate, up = np.split(y, 2, axis=-1)
    expected = residual + gate / (1 + np.exp(-gate)) * up
    for live in 2, 66:
        found = fused(live, pack(matrix, bias, gated=True))
        np.testing.assert_allclose(found[:live], expected[:live], atol=1e-4)


@pytest.mark.parametrize("name", ["fp8-channel", "int4-zeros"])
def test_inputs_that_a_mesh_pads_with_zeros_change_no_bit(name):
    form, _, inputs = CASES[name]
    wide, _ = random_matrix(form, 20, inputs + 200)
    parts = wide.values[:, : inputs * form.bits // 8], wide.scales, wide.zeros
    values, scales, zeros = (
        parts[0],
        *jax.tree.map(lambda x: x[:, : form.groups(inputs)], parts[1:]),
    )
    x = normal(0, 3, inputs)
    np.testing.assert_array_equal(
        linear(x, 3, pack(type(wide)(values, scales, zeros, form)), 20),
        linear(np.pad(x, ((0, 0), (0, 200))), 3, pack(wide), 20),
    )


@pytest.mark.parametrize("name", ["fp8-block", "int8-zeros", "int4-groups", "mxfp4"])
def test_very_small_and_very_large_activations_round_as_ordinary_ones_do(name):
    """The kernel rescales them by powers of two, which must neither overflow nor underflow."""
    form, outputs, inputs = CASES[name]
    x, packed = normal(0, 256, inputs), pack(random_matrix(form, outputs, inputs)[0])
    ordinary = np.asarray(linear(x, 3, packed, outputs))[:3]
    for factor in np.float32([2**-36, 2**36]):
        np.testing.assert_array_equal(linear(x * factor, 3, packed, outputs)[:3], ordinary * factor)
