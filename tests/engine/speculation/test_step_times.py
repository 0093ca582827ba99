"""Start-up's measurements, on a made-up chip whose costs are known."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engine.core.test_state_machine import FULL
from tokenloom.engine.speculation import step_times

LIMITS = replace(
    FULL,
    **{"max_model_len": 500, "max_num_batched_tokens": 64, "max_drafts": 4},
    **{"token_buckets": (16, 64), "row_buckets": (4, 32)},
)


def measured(monkeypatch, native):
    stalls = set()

    def seconds(_, case, longest):
        kind, tokens, context = case
        if len(stalls) < 3 and case not in stalls:  # a busy moment
            stalls.add(case)
            return 999
        return {
            "step": 10 + tokens + context * (0.02 + 0.01 * (tokens - 1)),
            "draft": 2 + tokens / 2 + context * 0.005,
            "prompt": 0.3 * tokens,
        }[kind]

    monkeypatch.setattr(step_times, "_time", seconds)
    layout = SimpleNamespace(numerics=SimpleNamespace(native=native), draft=True, head=None)
    runner = SimpleNamespace(limits=LIMITS, executor=SimpleNamespace(layout=layout))
    return step_times.measure_steps(runner)


def test_each_cost_is_found_despite_a_busy_moment(monkeypatch):
    step, draft, *by_token = measured(monkeypatch, native=True)
    assert step[1:17] == pytest.approx(range(11, 27))
    assert draft[1:] == pytest.approx([2.5, 3, 3.5, 4])
    assert by_token == pytest.approx([0.3, 0.02, 0.01, 0.005])


def test_rows_cost_as_much_as_their_bucket_where_padding_is_computed(monkeypatch):
    assert measured(monkeypatch, native=False).step == [0, 11, *[14] * 3, *[26] * 12, *[30] * 4]
