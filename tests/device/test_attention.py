"""Kernels run for real on their own platform. On a CPU the GPU's runs in Pallas's interpreter."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as tpu_kernel  # noqa: TID251

from tokenloom.engine.attention.check import Case, disagreement, run_case, tolerance
from tokenloom.engine.attention.choice import backend_named
from tokenloom.engine.attention.cpu import CpuAttention
from tokenloom.engine.attention.tpu import TpuAttention
from tokenloom.engine.attention.xla import XlaAttention
from tokenloom.engine.doctor.attention import plain_attention

PLATFORM = jax.default_backend()
ROWS = ((0, 1), (15, 1), (300, 1), (0, 37), (128, 1), (61, 70))
CASES = {
    "grouped": Case(8, 2, 32, "float32", rows=ROWS),
    "odd-sizes": Case(9, 3, 24, "bfloat16", rows=ROWS),
    "window-and-cap": Case(2, 2, 16, "float32", window=20, cap=1.5, rows=ROWS),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
needs_triton = pytest.mark.skipif(PLATFORM == "tpu", reason="needs a GPU or the interpreter")


@each_case
def test_the_xla_backend_is_plain_attention(case):
    backend = XlaAttention(16, decode_rows=2, decode_keys=32, prefill_queries=16, prefill_keys=48)
    np.testing.assert_allclose(run_case(backend, case), plain_attention(case), atol=tolerance(case))


@pytest.mark.skipif(PLATFORM != "cpu", reason="its layout suits only a CPU")
@pytest.mark.parametrize("page_size", [16, 12])
@each_case
def test_the_cpu_backend_is_plain_attention_despite_nan_in_unused_pages(case, page_size):
    backend = CpuAttention(page_size, decode_keys=32, decode_blocks=3, prefill_keys=48)
    np.testing.assert_allclose(run_case(backend, case), plain_attention(case), atol=tolerance(case))


@needs_triton
@each_case
def test_the_gpu_kernel_agrees_with_xla_despite_nan_in_unused_pages(case):
    backend = replace(backend_named("gpu", 12 if case.cap else 16, PLATFORM), most_splits=3)
    assert disagreement(backend, case) <= 1


@pytest.mark.skipif(PLATFORM == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (8, 1, 256), (12, 12, 64)], ids=str)
def test_the_platforms_kernel_at_the_sizes_of_real_models(heads):
    case = Case(*heads, "bfloat16", rows=((5000, 1), *ROWS, (900, 600)))
    assert disagreement(backend_named("auto", 64, PLATFORM), case) <= 1


def eager_tpu_kernel(queries, *arrays, sliding_window, soft_cap, **block_sizes):
    """JAX's reference for its kernel, after the kernel's own checks of its arguments."""
    tpu_kernel.dynamic_validate_inputs(queries, *arrays, **block_sizes)
    tpu_kernel.get_min_heads_per_blk(queries.shape[1], arrays[0].shape[2], *[queries.dtype] * 2)
    assert arrays[-1][0] > 0  # with no row, the kernel leaves a copy unfinished
    out = tpu_kernel.ref_ragged_paged_attention(
        queries, *arrays, sliding_window=sliding_window, soft_cap=soft_cap
    )
    return jnp.pad(out, ((0, len(queries) - len(out)), (0, 0), (0, 0)), constant_values=jnp.nan)


@pytest.mark.parametrize("rows", [((0, 1), (40, 9)), ((0, 9),)], ids=["mixed", "no-history"])
def test_the_tpu_layout_against_the_kernels_reference(rows):
    case = Case(9, 3, 24, "bfloat16", window=20, cap=1.5, rows=rows)
    out = run_case(TpuAttention(16, eager_tpu_kernel), case, jit=False)
    np.testing.assert_allclose(out, plain_attention(case), atol=tolerance(case))
