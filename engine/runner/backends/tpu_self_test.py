"""Checks each option of the TPU backend alone, so that one that fails costs nothing else."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...architecture import Architecture
from ...architecture.state import PagedState
from ...attention.self_test import Case, cases_for, error_in_tolerances, make_metadata
from ...attention.tpu import TpuAttention
from ...config import Numerics
from ...distributed.sharding import expert_shapes_per_device
from ...kernels.tpu import grouped_matmul
from ...limits import RESERVED_PAGE
from . import quantized_self_test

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
    states = [each for each in arch.states(devices) if isinstance(each, PagedState)]
    # Only the shapes matter here. Windows and the rest are checked later, with the options left.
    plain = (replace(each, window=None, logit_softcap=None, shared_from=None) for each in states)
    cases = cases_for(plain, numerics.dtype, numerics.cache_dtype)
    yield OptionCheck(
        "write_kernel",
        "the cache write",
        "XLA's scatter",
        lambda: max((write_error(backend, case) for case in cases), default=0),
    )
    if tuned := [
        case for case in cases if not backend.needs_own_kernel(case.state, case.cache_dtype)
    ]:
        alone = replace(backend, write_kernel=False)
        yield OptionCheck(
            "tuned_blocks",
            "attention in tuned blocks",
            "small blocks",
            lambda: max(
                error_in_tolerances(alone, replace(each, rows=LONG_ROWS)) for each in tuned
            ),
        )
    if shapes := expert_shapes_per_device(arch, devices):
        yield OptionCheck(
            "expert_tiling",
            "the experts' tiled product",
            "XLA's own tiles",
            lambda: max(grouped_matmul.error_in_tolerances(numerics, *shape) for shape in shapes),
        )
    if products := quantized_self_test.quantized_products(arch, devices):
        yield OptionCheck(
            "quantized_kernel",
            "the quantized product",
            "XLA's product",
            lambda: quantized_self_test.error_in_tolerances(numerics, products),
        )


def write_error(backend: TpuAttention, case: Case) -> float:
    """Every token must arrive exactly as XLA's scatter puts it, and nothing else may change."""
    rng, page_size = np.random.default_rng(0), backend.page_size
    # Two decodes, and chunks that cross pages and the kernel's blocks. Padding follows them.
    spans = [range(5, 6), range(0, 1), range(page_size - 3, page_size + 150), range(0, 37)]
    pages_per_row = -(-max(span.stop for span in spans) // page_size)
    table = 1 + rng.permutation(len(spans) * pages_per_row).reshape(len(spans), -1)
    batch, state = make_metadata(spans, table, page_size), case.state
    shape = backend.cache_shape(1 + table.size, state, case.cache_dtype)
    before = rng.standard_normal(shape.shape, np.float32).astype(shape.dtype)
    new_shape = 2, len(batch.positions), case.kv_heads, case.head_size
    keys, values = rng.standard_normal(new_shape, np.float32).astype(case.dtype)

    def written(backend: TpuAttention) -> np.ndarray:
        def write(cache: jax.Array, keys: Any, values: Any, batch: Any) -> jax.Array:
            plan = backend.plan(batch, state, case.dtype)
            return backend.write(cache, keys, values, plan, state)[0]

        arguments = jnp.array(before), keys, None if case.latent_size else values, batch
        return np.array(jax.jit(write, donate_argnums=0)(*arguments))

    expected = written(replace(backend, write_kernel=False))
    expected[RESERVED_PAGE] = before[RESERVED_PAGE]  # a kernel does not write padding
    return 0 if np.array_equal(written(backend), expected) else np.inf
