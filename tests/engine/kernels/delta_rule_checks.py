"""What must hold of the gated delta rule on every backend."""

import numpy as np

from tokenloom.engine.attention.delta_rule.self_test import (
    DRAFT_STEPS,
    Row,
    draw_problem,
    recurrence,
    run_steps,
    select,
)


def compare(rule, problem, steps, tolerance, drafts=False):
    """NaN must be where NumPy's recurrence has it, and nowhere else."""
    found, arrays = run_steps(rule, problem, steps, drafts)
    with np.errstate(all="ignore"):
        expected = select(recurrence(rule.shape, problem), [row for rows in steps for row in rows])
    np.testing.assert_allclose(found, expected, atol=tolerance, equal_nan=True)
    return expected, arrays


def check_that_nan_is_contained(rule):
    problem = draw_problem(rule.shape, sequences=7, tokens=40)
    problem.qkvz[0, 0] = problem.ba[0, 0] = np.nan  # all of a decode row's token
    problem.qkvz[1, 20] = problem.ba[1, 20] = np.nan  # all of a token in mid-chunk
    problem.qkvz[4, 20, rule.shape.key_heads * rule.shape.key_size] = np.inf  # one key
    problem.qkvz[5, 20, rule.shape.channels - 1] = np.nan  # one value
    problem.ba[6, 20, 0] = problem.ba[6, 25, -1] = np.nan  # one beta, and one decay
    spoiled = 1, 4, 5, 6
    first = [Row(0, 0, 1, 0, {1: 14}), Row(2, 0, 1, 0, {1: 2})]
    first += [Row(n, 0, 30, 0, {18: n + 7, 30: n}) for n in spoiled] + [Row(3, 0, 30, 0, {30: 3})]
    second = [Row(2, 1, 2, 2, {2: 2}), Row(1, 30, 31, 1, {31: 1})]
    second += [Row(n, 18, 20, n + 7, {20: n + 7}) for n in spoiled] + [Row(3, 30, 40, 3, {40: 3})]
    expected, arrays = compare(rule, problem, [first, second], 2e-4)
    assert np.isnan(expected).any(axis=1).sum() == 2 + 10 * len(spoiled)
    for array in arrays:  # entries that no token names are left alone
        assert np.isnan(array[[0, 7, 9, 10, 15]]).all()


def check_rows_with_drafts(rule):
    """Token 74 of sequence 1 is a draft that is not finite. Two rows go on from before it."""
    problem = draw_problem(rule.shape, tokens=90)
    compare(rule, problem, DRAFT_STEPS, 2e-4, drafts=True)
    problem.qkvz[1, 74] = problem.ba[1, 74] = np.nan
    expected, _ = compare(rule, problem, DRAFT_STEPS, 2e-4, drafts=True)
    assert np.isnan(expected).any(axis=1).sum() == 2 + 3 + 5


def check_extremes(rule):
    """One key, written at full strength with no decay, is the worst case of a chunk's inverse."""
    problem, heads = draw_problem(rule.shape, sequences=2, tokens=90), rule.shape.value_heads
    repeated = problem.qkvz[0, :, : 2 * rule.shape.key_heads * rule.shape.key_size]
    repeated[:] = repeated[0] + 0.01 * repeated
    problem.ba[0, :, :heads], problem.ba[0, :, heads:] = 30, -100
    problem.ba[1, 5::17, heads:] = 1e7  # the state is forgotten at once
    compare(rule, problem, [[Row(n, 0, 90, 0, {90: n + 1}) for n in range(2)]], 1e-3)
