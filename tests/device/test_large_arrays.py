"""The GPU's kernels read from beyond element 2**31, where a 32-bit offset would overflow."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.device.test_attention import PLATFORM, needs_triton, ragged_batch
from tokenloom.engine.architecture.state import PagedState
from tokenloom.engine.attention import gpu

pytestmark = [pytest.mark.slow, needs_triton]


def ending_in(tail, length):
    """Zeros and then `tail`. On a CPU the zeros take no memory, since they are never touched."""
    memory = mmap.mmap(-1, length * tail[0].nbytes, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, tail.dtype).reshape(length, *tail.shape[1:])
    array[-len(tail) :] = tail
    assert array[: -len(tail)].size >= 2**31
    return jax.device_put(array, may_alias=True)


def test_the_last_expert():
    from tokenloom.engine.kernels.gpu.grouped_matmul import ragged_dot

    rng = np.random.default_rng(0)
    x, last = rng.integers(-4, 5, (3, 1024)), rng.integers(-127, 128, (1, 1024, 1024), np.int8)
    sizes = np.pad(np.int32([3]), (2048, 0))
    found = jax.jit(ragged_dot, static_argnums=3)(
        x.astype(jnp.bfloat16), ending_in(last, 2049), sizes, PLATFORM == "cpu"
    )
    np.testing.assert_array_equal(found, x @ last[0])


def test_the_last_page():
    backend, rng, pages = gpu.GpuAttention(16, PLATFORM == "cpu"), np.random.default_rng(0), 2**19
    page = rng.normal(size=(1, 16, 2, 128)).astype(jnp.bfloat16)
    query = rng.normal(0, 0.2, (1, 1, 128)).astype(jnp.bfloat16)
    batch = ragged_batch([range(15, 16)], tokens=1, rows=1)._replace(page_table=np.int32([[pages]]))

    @jax.jit
    def attend(query, cache, batch):
        state = PagedState(heads=1, kv_heads=1, head_size=128)
        return backend.attend(cache, query, None, backend.plan(batch, state, "bfloat16"), state)

    keys, values = page[0].astype(float).swapaxes(0, 1)
    weights = np.exp(keys @ query[0, 0].astype(float))
    found = np.asarray(attend(query, ending_in(page, pages + 1), batch), float)
    np.testing.assert_allclose(found[0, 0], weights @ values / weights.sum(), atol=2e-2)
