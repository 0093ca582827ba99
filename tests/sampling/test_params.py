import math

import numpy as np
import pytest

from tokenloom.sampling import InvalidRequestError, SamplingParams
from tokenloom.sampling.params import resolve

BAD_VALUES = {
    "n": [0, 10_000_000, 1.5, True],
    "temperature": [-0.1, 100.1, math.nan, math.inf, "1", 10**400],
    "top_k": [-2, 1.5, math.inf, math.nan],
    "top_p": [-0.1, 1.01, math.nan],
    "min_p": [-0.1, 1.1],
    "seed": [2**63, -(2**63) - 1, 0.5],
    "repetition_penalty": [0, -1, math.inf],
    "frequency_penalty": [2.1, -2.1],
    "presence_penalty": [2.1, -2.1],
    "logit_bias": [{1: 101}, {"one": 1}, [1], {1: math.nan}, dict.fromkeys(range(1025), 1)],
    "allowed_token_ids": [[], [-1], "12", [1.5]],
    "bad_words": ["word", [""], [1], ["\ud83d"]],
    "max_tokens": [-2],
    "min_tokens": [-1],
    "stop": ["", [""], [None], ["a"] * 65, "a" * 1025],
    "stop_token_ids": [[-1], 3],
    "ignore_eos": [1, "true"],
    "top_logprobs": [-1, 21, True],
    "prompt_logprobs": [-1, 21],
    "logprobs_mode": ["raw_logits"],
}


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(field):
    for value in BAD_VALUES[field]:
        with pytest.raises(InvalidRequestError, match=field) as refusal:
            SamplingParams(**{field: value})
        assert refusal.value.field == field


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(InvalidRequestError, match="min_tokens"):
        SamplingParams(min_tokens=5, max_tokens=4)


def test_numpy_values_are_accepted():
    params = SamplingParams(seed=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(2))
    assert params == SamplingParams(seed=3, top_p=0.5, stop_token_ids=[0, 1])


def test_whole_floats_become_integers():
    params = SamplingParams(top_k=2.0, stop_token_ids=[3.0], logit_bias={4.0: 1})
    assert repr(params) == repr(SamplingParams(top_k=2, stop_token_ids=[3], logit_bias={4: 1}))


def test_max_tokens_of_minus_one_is_no_limit():
    assert SamplingParams(max_tokens=-1, min_tokens=5) == SamplingParams(min_tokens=5)


def test_later_edits_to_a_callers_list_change_nothing():
    stops = ["a"]
    params = SamplingParams(stop=stops)
    stops.append("b")
    assert params.stop == ("a",)


def test_zero_is_a_value_and_none_is_not():
    defaults = SamplingParams(temperature=0.7, top_k=40, top_logprobs=5)
    resolved = resolve(SamplingParams(temperature=0, top_logprobs=0), defaults)
    assert (resolved.temperature, resolved.top_k, resolved.top_logprobs) == (0, 40, 0)
    assert resolve(SamplingParams()).top_logprobs is None
