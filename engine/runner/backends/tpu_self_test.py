"""Checks each option of the TPU backend alone, so that one that fails costs nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...architecture import Architecture
from ...attention.self_test import Case, error_in_tolerances
from ...attention.tpu import TpuAttention
from ...config import Numerics
from ...distributed.sharding import expert_shapes_per_device
from ...kernels.tpu import grouped_matmul
from ...kernels.tpu.cache_write import find_runs, write_runs
from ...state import PagedState

# Each row is (cached tokens, new tokens). The first is long enough for a long context's blocks.
LONG_ROWS = ((4200, 1), (16, 1), (61, 230))


class OptionCheck(NamedTuple):
    option: str  # a field of `TpuAttention`
    subject: str
    replacement: str  # what serves with the option off
    measure: Callable[[], float]  # the error in tolerances, so up to 1 passes


def option_checks(
    backend: TpuAttention, arch: Architecture, numerics: Numerics, devices: int
) -> Iterator[OptionCheck]:
    state = next(each for each in arch.states(devices) if isinstance(each, PagedState))
    case = Case(state.heads, state.kv_heads, state.head_size, numerics.dtype, rows=LONG_ROWS)
    yield OptionCheck(
        "write_kernel", "the cache write", "XLA's scatter", lambda: write_error(backend, case)
    )
    yield OptionCheck(
        "tuned_blocks",
        "attention in tuned blocks",
        "small blocks",
        lambda: error_in_tolerances(replace(backend, write_kernel=False), case),
    )
    if shapes := expert_shapes_per_device(arch, devices):
        yield OptionCheck(
            "expert_tiling",
            "the experts' tiled product",
            "XLA's own tiles",
            lambda: max(grouped_matmul.error_in_tolerances(numerics, *shape) for shape in shapes),
        )


def write_error(backend: TpuAttention, case: Case) -> float:
    """Every token must arrive exactly, and nothing else may change."""
    rng, page_size = np.random.default_rng(0), backend.page_size
    # Two decodes, and chunks that cross pages and the kernel's blocks. Padding follows them.
    spans = [range(5, 6), range(0, 1), range(page_size - 3, page_size + 150), range(0, 37)]
    pages_per_row = -(-max(span.stop for span in spans) // page_size)
    table = 1 + rng.permutation(len(spans) * pages_per_row).reshape(len(spans), -1)
    starts, positions = np.cumsum([0, *map(len, spans)]), np.concatenate(spans)
    pages = table[np.repeat(range(len(spans)), np.diff(starts)), positions // page_size]
    shape = backend.cache_shape(1 + table.size, case.state, case.cache_dtype)
    expected = rng.normal(size=shape.shape).astype(case.dtype)
    new = rng.normal(size=(len(pages) + 16, *shape.shape[2:])).astype(case.dtype)

    def write(cache: jax.Array, new: jax.Array, *indices: jax.Array) -> jax.Array:
        return write_runs(cache, new, find_runs(*indices, page_size=page_size))

    indices = np.pad(positions, (0, 16)), np.pad(pages, (0, 16)), starts
    found = jax.jit(write, donate_argnums=0)(jnp.array(expected), new, *map(np.int32, indices))
    found = np.asarray(found)
    expected[pages, positions % page_size] = new[: len(pages)]
    return 0 if np.array_equal(found, expected) else np.inf
