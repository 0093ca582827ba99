import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.sampling import InvalidRequestError, SamplingParams
from tokenloom.sampling.repetition import RepetitionDetector

blocks = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 5))


@given(st.lists(blocks, max_size=6), st.integers(1, 6), st.integers(0, 6), st.integers(2, 4))
def test_it_fires_exactly_when_brute_force_does(pieces, largest, smallest, count):
    tokens = [token for block, copies in pieces for token in block * copies]
    smallest = min(smallest, largest)
    detector = RepetitionDetector(largest, smallest, count)
    for end in range(1, len(tokens) + 1):
        output, sizes = tokens[:end], range(max(1, smallest), min(largest, end) + 1)
        expected = any(output[-size * count :] == output[-size:] * count for size in sizes)
        assert detector.add(output[-1]) == expected


@pytest.mark.parametrize(
    "value",
    [
        {"max_pattern_size": -1},
        {"max_pattern_size": 1025, "min_count": 2},
        {"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2},
        {"max_pattern_size": 2, "min_count": 1},
        {"max_pattern_size": 2},
        {"max_size": 2},
        True,
    ],
    ids=str,
)
def test_bad_settings_are_refused(value):
    with pytest.raises(InvalidRequestError, match="repetition_detection"):
        SamplingParams(repetition_detection=value)
