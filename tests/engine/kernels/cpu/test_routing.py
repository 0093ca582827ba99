import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu.routing import mix, route

pytestmark = needs_cpu_kernels


@pytest.mark.parametrize("normalised", [False, True])
def test_routing_and_mixing(normalised):
    logits, outputs, live = 3 * normal(0, 10, 19), normal(1, 10, 4, 21), np.int32(10)
    logits[0], logits[9, 5] = 1, np.nan
    shares, chosen = route(logits, live, 4, normalised)
    best = np.argsort(-logits, kind="stable")[:, :4]
    expected = np.exp(np.take_along_axis(logits, best, 1))
    expected /= (expected if normalised else np.exp(logits)).sum(1, keepdims=True)
    expected[9] = np.nan
    np.testing.assert_array_equal(chosen[:9], best[:9])
    assert set(chosen[9].tolist()) <= set(range(19))
    mixed = np.einsum("rcs,rc->rs", outputs, expected)
    np.testing.assert_allclose(mix(outputs, shares, live), mixed, atol=1e-5)
