"""Measures one device's roofline: its memory bandwidth and its matmul rate."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...kernels.matmul import dot


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):  # the first call compiles, and is not counted
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _filled(rows: int, columns: int, dtype: str) -> jax.Array:
    """A matrix of varied values, since some devices multiply zeros faster."""
    row, column = jnp.arange(rows)[:, None], jnp.arange(columns)
    return jax.jit(lambda: ((row * 37 + column * 11) % 251 / 251 - 0.5).astype(dtype))()


def read_bandwidth() -> float:
    """Bytes read per second, measured on an array far larger than any cache."""
    array = _filled(2**15 if jax.default_backend() == "cpu" else 2**18, 4096, "float32")
    total = jax.jit(lambda array: array.sum(axis=1))
    return array.nbytes / median_seconds(lambda: total(array), 9)


def matmul_rate(dtype: str) -> float:
    """Floating-point operations per second, in a large square matmul."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, product = _filled(size, size, dtype), jax.jit(dot)
    return 2 * size**3 / median_seconds(lambda: product(matrix, matrix), 9)
