import numpy as np
import pytest

from tokenloom.engine.kernels.cpu import build


# A test file imports this, since the sanitizer's run reads no conftest.py.
@pytest.fixture(autouse=True)
def three_threads():
    build.load().tokenloom_set_threads(3)
    yield
    build.load().tokenloom_set_threads(build.thread_count())


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def normed(x, weight, bias, eps):
    x = np.float64(x) if bias is None else x - np.float64(x).mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight + (
        0 if bias is None else bias
    )
