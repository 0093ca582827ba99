import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal, normed
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu import linear as kernel
from tokenloom.engine.kernels.cpu.rowwise import NormWeights

pytestmark = needs_cpu_kernels

# The weights' type, and the bits that activations are rounded to.
FORMATS = [(dtype, 32) for dtype in kernel.DEPTHS] + [("int8", 16), ("int8", 8)]
each_format = pytest.mark.parametrize(("dtype", "bits"), FORMATS)
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def weights(dtype, *shape):
    """As stored, their scales, and what they stand for."""
    if dtype != "int8":
        stored = (normal(1, *shape) / shape[-1] ** 0.5).astype(jnp.dtype(dtype))
        return stored, None, stored.astype(np.float64)
    stored = np.random.default_rng(1).integers(-127, 128, shape, np.int8)
    scale = np.float32((2 + normal(2, *shape[:-1]).clip(-1, 1)) / 150 / shape[-1] ** 0.5)
    return stored, scale, stored * np.float64(scale[..., None])


def rounded_to_8_bits(x):
    """To 255 levels that span each row and zero."""
    above, below = (np.maximum(side.max(-1, keepdims=True), 0) for side in (x, -x))
    scale = (above + below) / np.float32(254)
    zero = np.round((above - below) / (2 * scale))
    return np.float64((np.round(x * (1 / scale)) - zero).clip(-128, 127) + zero) * scale


@functools.partial(jax.jit, static_argnames=("outputs", "gated", "activation", "input_bits"))
def linear(x, live, weight, scale, bias=None, *, outputs, gated=False, **options):
    matrix = kernel.pack(weight, scale, bias, gated=gated)
    return kernel.linear(x, live, matrix, outputs, gated=gated, **options)


@each_format
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (64, 128), (130, 333)])
def test_a_product_of_any_shape_gives_each_row_the_same_bits(dtype, bits, outputs, inputs):
    x, (stored, scale, exact) = normal(0, 131, inputs) + 0.5, weights(dtype, outputs, inputs)
    product = functools.partial(
        linear, weight=stored, scale=scale, outputs=outputs, input_bits=bits
    )
    whole = np.asarray(product(x, 131))
    expected = (rounded_to_8_bits(x) if bits == 8 else x) @ exact.T
    np.testing.assert_allclose(whole, expected, atol=1e-3 if bits == 16 else 2e-5)
    for live in *range(15), 25, 100:
        moved = np.roll(x, -live, axis=0)
        moved[live:] = np.nan
        np.testing.assert_array_equal(product(moved, live)[:live], np.roll(whole, -live, 0)[:live])


@pytest.mark.parametrize("bits", [8, 16])
def test_integer_sums_do_not_overflow_at_the_extremes(bits):
    inputs = 28_672
    stored = np.repeat(np.int8([[127], [-127]]), inputs, axis=1)
    x = np.repeat(np.float32([[3], [-3], [0]]), inputs, axis=1)
    found = linear(x, 3, stored, np.ones(2, np.float32), outputs=2, input_bits=bits)
    np.testing.assert_allclose(found, np.float64(x) @ stored.T, rtol=1e-6)


@each_format
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(dtype, bits):
    x, (stored, scale, _) = normal(0, 5, 70), weights(dtype, 20, 70)
    sound = np.asarray(linear(x, 5, stored, scale, outputs=20, input_bits=bits))
    x[1, 69], x[3, 0] = np.nan, np.inf
    found = np.asarray(linear(x, 5, stored, scale, outputs=20, input_bits=bits))
    assert not np.isfinite(found[1::2]).any()
    np.testing.assert_array_equal(found[::2], sound[::2])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_product_with_its_norm_bias_activation_and_residual(activation, gated):
    x, residual, norm = normal(0, 9, 50), normal(3, 9, 21), (normal(4, 50), None, 0.1)
    stored, scale, exact = weights("int8", 21 * (1 + gated), 50)
    bias = np.linspace(-120, 120, len(stored), dtype=np.float32) ** 3 / 120**2

    @jax.jit
    def fused(x):
        options = {"activation": activation, "gated": gated, "residual": residual}
        matrix = kernel.pack(stored, scale, bias, gated=gated)
        return kernel.linear(x, np.int32(9), matrix, 21, norm=NormWeights(*norm), **options)

    y = normed(x, *norm) @ exact.T + bias
    y = ACTIVATIONS[activation](y[:, :21]) * (y[:, 21:] if gated else 1)
    np.testing.assert_allclose(fused(x), residual + y, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", kernel.DEPTHS)
def test_each_row_is_multiplied_by_its_own_experts_alone(dtype):
    stored, scale, exact = weights(dtype, 6, 37, 45)
    experts = np.random.default_rng(0).choice([0, 1, 1, 1, 1, 3, 5], (70, 3)).astype(np.int32)
    if scale is None:
        stored[[2, 4]] = np.nan
    for x in normal(0, 70, 45), normal(0, 70, 3, 45):
        found = linear(x, 66, stored, scale, outputs=37, experts=experts)
        expected = (exact[experts] @ x.reshape(70, -1, 45, 1))[..., 0]
        np.testing.assert_allclose(found[:66], expected[:66], atol=2e-5)


@pytest.mark.parametrize("dtype", kernel.DEPTHS)
def test_an_embedding_is_read_back_from_its_packed_matrix(dtype):
    (stored, scale, exact), ids = weights(dtype, 53, 37), np.int32([0, 52, 16, 15, 16])
    found = jax.jit(lambda: kernel.lookup(kernel.pack(stored, scale), ids, 37))()
    np.testing.assert_allclose(found, exact[ids], rtol=1e-6)
