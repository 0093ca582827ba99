"""The accelerators' delta rules against NumPy. On a CPU the GPU's runs in Triton's interpreter."""

import jax
import numpy as np
import pytest

from tests.device.test_attention import PLATFORM, needs_triton
from tests.engine.kernels import delta_rule_checks as checks
from tokenloom.engine.attention.delta_rule import self_test
from tokenloom.engine.attention.delta_rule.backend import DeltaShape
from tokenloom.engine.attention.delta_rule.gpu import GpuDeltaRule
from tokenloom.engine.attention.delta_rule.xla import XlaDeltaRule

SHAPE = DeltaShape(key_heads=2, value_heads=4, key_size=21, value_size=24, taps=4)
XLA, GPU = XlaDeltaRule(SHAPE, "float32"), GpuDeltaRule(SHAPE, "float32", PLATFORM == "cpu")
each_rule = pytest.mark.parametrize(
    "rule",
    [
        pytest.param(XLA, id="xla"),
        pytest.param(GPU, id="gpu", marks=[pytest.mark.slow, needs_triton]),
    ],
)


@each_rule
def test_rows_go_on_from_any_stored_state(rule):
    assert self_test.error_in_tolerances(rule, "float32") <= 1


@pytest.mark.slow
@needs_triton
def test_the_gpu_kernels_in_bfloat16_at_a_real_head_size():
    rule = GpuDeltaRule(DeltaShape(1, 1, 128, 128, 3), "bfloat16", PLATFORM == "cpu")
    assert self_test.error_in_tolerances(rule, "bfloat16") <= 1


@each_rule
def test_a_nan_spoils_only_its_own_row_from_its_token_on(rule):
    checks.check_that_nan_is_contained(rule)


@each_rule
def test_rows_with_drafts_store_each_state_whatever_follows_it(rule):
    checks.check_rows_with_drafts(rule)


@each_rule
def test_repeated_keys_and_extreme_decays(rule):
    checks.check_extremes(rule)


@pytest.mark.parametrize("drafts", [False, True])
def test_the_xla_form_never_copies_the_pool(drafts):
    problem = self_test.draw_problem(SHAPE, 1, self_test.TOKENS)
    batch = self_test.make_metadata([], drafts)
    pool = tuple(
        jax.ShapeDtypeStruct((99_999, *shape), dtype) for shape, dtype in SHAPE.state.arrays
    )
    lowered = self_test.jitted(XLA, 1e-3).lower(
        problem.qkvz[0], problem.ba[0], problem.weights, batch, pool
    )
    memory, sizes = lowered.compile().memory_analysis(), [4 * np.prod(x.shape) for x in pool]
    assert memory.alias_size_in_bytes >= sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 4
