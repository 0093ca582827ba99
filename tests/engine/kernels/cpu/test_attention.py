from dataclasses import replace

import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.attention import self_test
from tokenloom.engine.attention.cpu import NativeAttention
from tokenloom.engine.attention.self_test import Case, plain_attention, run_case

pytestmark = needs_cpu_kernels

ROWS = ((0, 1), (15, 1), (300, 1), (0, 37), (128, 1), (126, 5), (61, 140))
CASES = {
    "grouped": Case(8, 2, 32, "float32", rows=ROWS),
    "odd-sizes": Case(9, 3, 23, "float32", rows=ROWS),
    "bfloat16": Case(5, 1, 112, "bfloat16", rows=ROWS),
    "large-group": Case(50, 1, 4, "float32", window=1, rows=ROWS),
    "window-and-cap": Case(2, 2, 16, "float32", window=20, logit_softcap=1.5, rows=ROWS),
    "long-window": Case(2, 1, 64, "bfloat16", window=150, rows=ROWS),
    "sinks-in-fp8": Case(6, 2, 24, "float32", window=128, rows=ROWS, sinks=True, fp8=True),
    "latent": Case(20, 1, 45, "bfloat16", window=150, rows=ROWS, latent_size=37, shared=True),
    "latent-in-fp8": Case(64, 1, 40, "float32", rows=ROWS, latent_size=32, fp8=True),
}


@pytest.mark.parametrize("page_size", [1, 12, 16, 160])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_despite_nan_in_unused_pages(case, page_size):
    found = run_case(NativeAttention(page_size), case)
    np.testing.assert_allclose(found, plain_attention(case), atol=1e-5)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_gives_a_token_the_same_bits_in_any_chunk_and_page(case):
    whole = run_case(NativeAttention(16), replace(case, rows=((0, 290),)))
    for page_size, new in (16, 1), (16, 33), (6, 40):
        chunk = run_case(NativeAttention(page_size), replace(case, rows=((290 - new, new),)))
        np.testing.assert_array_equal(chunk, whole[-new:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_a_token_that_is_not_finite_reaches_only_the_tokens_that_see_it(part, dtype, monkeypatch):
    case = Case(2, 1, 8, dtype, window=10, rows=((0, 40),))
    expected, inputs = plain_attention(case), self_test.draw_inputs(case)
    inputs[0][part][20, 0, 3], expected[20:30] = np.nan, np.nan
    monkeypatch.setattr(self_test, "draw_inputs", lambda case: inputs)
    np.testing.assert_allclose(run_case(NativeAttention(16), case), expected, atol=1e-5)
