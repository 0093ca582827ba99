import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.server.http.encoding import lean_list, to_json, to_parts

TEXT = st.text('a"\\\0\n\x85\u2028\u2029é😀')
SCALARS = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def lean(value):
    if isinstance(value, dict):
        return {key: lean(inner) for key, inner in value.items()}
    return lean_list(map(lean, value), at_once=2) if isinstance(value, list) else value


@given(VALUES)
def test_any_value_is_one_line_that_reads_back_however_it_was_encoded(value):
    assert json.loads(b"".join(to_parts(lean(value)))) == value
    for text in to_json(value), to_json(lean(value)):
        (line,) = text.decode().splitlines()
        assert json.loads(line) == value


@pytest.mark.parametrize("odd", [10**30, "half \ud83d"])
def test_what_a_client_may_send_can_be_sent_back(odd):
    value = {"odd": odd, "list": [1, 2, 3]}
    assert json.loads(b"".join(to_parts(lean(value)))) == value
