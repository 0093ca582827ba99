import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.engine.tokenizer.detokenizer import IncrementalDetokenizer
from tokenloom.engine.tokenizer.tokenizer import Tokenizer

letters = st.text("ab 语😀", min_size=1, max_size=4)


@given(st.lists(letters, max_size=8), st.lists(letters, max_size=3), st.booleans(), st.data())
def test_a_stream_of_bytes_cut_anywhere_ends_at_the_first_stop(parts, stops, include_stop, data):
    raw = "".join(parts).encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {len(raw)})
    stream, sent = IncrementalDetokenizer(tuple(stops), include_stop=include_stop), ""
    for start, end in zip([0, *cuts], cuts, strict=False):
        text, stop = stream.add(raw[start:end])
        sent += text
        so_far = raw[:end].decode(errors="ignore")
        if found := [(so_far.find(s), s) for s in stops if s in so_far]:
            at, expected = min(found)
            assert (sent, stop) == (so_far[:at] + expected * include_stop, expected)
            return
        assert stop is None
        # No more is held back than could still become a stop string.
        assert sent == so_far or any(s.startswith(so_far[len(sent) :]) for s in stops)
    assert sent + stream.flush() == "".join(parts)


@pytest.fixture(scope="module", params=["byte_model", "piece_model"])
def tokenizer(request):
    return Tokenizer.load(request.getfixturevalue(request.param), None)


@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_token_bytes_spell_the_text_they_came_from(tokenizer, text):
    first, *rest = tokenizer.encode(f"a {text} 你好 👩‍🚀")
    assert b"".join(map(tokenizer.piece, rest)).decode() == f" {text} 你好 👩‍🚀"
    assert tokenizer.piece(first).strip() == b"a"
