import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels import delta_rule_checks as checks
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.attention.delta_rule import self_test
from tokenloom.engine.attention.delta_rule.backend import DeltaShape
from tokenloom.engine.attention.delta_rule.self_test import STEPS, Row
from tokenloom.engine.kernels.cpu import build
from tokenloom.engine.kernels.cpu.delta_rule import NativeDeltaRule

pytestmark = needs_cpu_kernels
RULE = NativeDeltaRule(DeltaShape(key_heads=2, value_heads=4, key_size=21, value_size=40, taps=4))


@pytest.mark.parametrize("shape", [RULE.shape, DeltaShape(1, 1, 128, 128, 2)])
def test_rows_go_on_from_any_stored_state(shape):
    assert self_test.error_in_tolerances(NativeDeltaRule(shape), "float32") <= 1


def test_a_nan_spoils_only_its_own_row_from_its_token_on():
    checks.check_that_nan_is_contained(RULE)


def test_rows_with_drafts_store_each_state_whatever_follows_it():
    checks.check_rows_with_drafts(RULE)


def test_repeated_keys_and_extreme_decays():
    checks.check_extremes(RULE)


def test_the_bits_do_not_depend_on_batch_chunks_snapshots_or_threads():
    problem = self_test.draw_problem(RULE.shape)
    in_pieces, _ = self_test.run_steps(RULE, problem, STEPS)
    build.load().tokenloom_set_threads(1)
    alone, _ = self_test.run_steps(RULE, problem, [[Row(n, 0, 160, 0, {160: 1})] for n in range(4)])
    rows = [row for step in STEPS for row in step]
    np.testing.assert_array_equal(in_pieces, self_test.select(alone.reshape(4, 160, -1), rows))
