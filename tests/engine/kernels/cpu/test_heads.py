import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal, normed
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu.heads import split_heads
from tokenloom.engine.kernels.cpu.rowwise import NormWeights, normalise

pytestmark = needs_cpu_kernels


@pytest.mark.parametrize("size", [1, 16, 75])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(size, centred):
    x, norm = normal(0, 19, size) + 3, (normal(1, size), normal(2, size) if centred else None, 0.01)
    found = normalise(x, np.int32(19), NormWeights(*norm))
    np.testing.assert_allclose(found, normed(x, *norm), atol=1e-5)


@pytest.mark.parametrize(("size", "rotated"), [(6, True), (80, True), (7, False)])
def test_heads_are_normed_rotated_and_scaled(size, rotated):
    qkv, angles = normal(0, 11, 10, size), normal(1, 11, 1, size // 2)
    norms = [NormWeights(normal(seed, size), None, 0.01) for seed in (2, 3)]
    rotation = (np.cos(angles), np.sin(angles)) if rotated else None

    def expected(x, norm):
        x = normed(x, *norm)
        if not rotated:
            return x
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    q, k, v = split_heads(qkv.reshape(11, -1), np.int32(11), (6, 2), norms, rotation, 0.3)
    np.testing.assert_allclose(q, 0.3 * expected(qkv[:, :6], norms[0]), atol=1e-5)
    np.testing.assert_allclose(k, expected(qkv[:, 6:8], norms[1]), atol=1e-5)
    np.testing.assert_array_equal(v, qkv[:, 8:])
