import numpy as np
import pytest
from scipy.special import expit

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal, normed
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu.heads import gate_heads, split_heads
from tokenloom.engine.kernels.cpu.rowwise import NormWeights, multiply_add, normalise

pytestmark = needs_cpu_kernels


@pytest.mark.parametrize("size", [1, 16, 75])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(size, centred):
    x, norm = normal(0, 19, size) + 3, (normal(1, size), normal(2, size) if centred else None, 0.01)
    found = normalise(x, np.int32(19), NormWeights(*norm))
    np.testing.assert_allclose(found, normed(x, *norm), atol=1e-5)


@pytest.mark.parametrize(
    ("size", "half", "kv_heads", "keys_as_values"),
    [(6, 3, 2, False), (80, 40, 2, True), (7, 0, 2, False), (80, 19, 2, False), (20, 10, 0, False)],
)
def test_heads_are_normed_rotated_and_scaled(size, half, kv_heads, keys_as_values):
    qkv, angles = normal(0, 11, 12, size), normal(1, 11, 1, half)
    norms = [NormWeights(normal(seed, size), None, 0.01) for seed in (2, 3, 4)]
    norms[2] = norms[2] if keys_as_values else NormWeights()
    rotation = (np.cos(angles), np.sin(angles)) if half else None

    def expected(x, norm):
        x = normed(x, *norm)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)

    q, k, v = split_heads(
        qkv.reshape(11, -1), np.int32(11), (6, kv_heads, size), norms, rotation, 0.3, keys_as_values
    )
    keys, values = qkv[:, 6 : 6 + kv_heads], qkv[:, 6 + kv_heads : 6 + 2 * kv_heads]
    np.testing.assert_allclose(q, 0.3 * expected(qkv[:, :6], norms[0]), atol=1e-5)
    np.testing.assert_allclose(k, expected(keys, norms[1]), atol=1e-5)
    if keys_as_values:
        np.testing.assert_allclose(v, normed(keys, *norms[2]), atol=1e-5)
    else:
        np.testing.assert_array_equal(v, values)


@pytest.mark.parametrize("size", [5, 48])
def test_the_last_columns_of_the_projection_gate_the_heads(size):
    x, projected = normal(0, 11, size), 30 * normal(1, 11, 70)
    found = gate_heads(x, projected, np.int32(11))
    np.testing.assert_allclose(found, x * expit(projected[:, -size:]), atol=1e-6)


@pytest.mark.parametrize("size", [5, 48])
def test_a_scaled_sum_is_rounded_twice(size):
    x, addend, factor = normal(0, 11, size), normal(1, 11, size), normal(2, 1)
    np.testing.assert_array_equal(multiply_add(x, factor, None, np.int32(11)), x * factor)
    np.testing.assert_array_equal(multiply_add(x, 0.3, addend, np.int32(11)), x * 0.3 + addend)
