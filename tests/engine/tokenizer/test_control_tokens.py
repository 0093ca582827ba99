"""Typed control tokens, against tokenizers that have never heard of them."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenloom.engine.tokenizer.tokenizer import Tokenizer

SPECIAL, TAG, BARRED, HTML = "<|typed|>", "<result>", "<\uff5cUser\uff5c>", "<table>"
CONTROL = [SPECIAL, SPECIAL + ">", TAG, BARRED]
FRAGMENTS = [*CONTROL, HTML, "<|typed", "|>", "<", " ", "\n", "the dog", "é", "12"]


def load(folder, typed):
    """`<open>` swallows the space after it, as some of Phi-3's tokens do."""
    backend = AutoTokenizer.from_pretrained(folder)
    backend.add_tokens([tokenizers.AddedToken("<open>", rstrip=True)], special_tokens=True)
    backend.add_tokens([HTML])
    if typed:
        backend.add_tokens(CONTROL[:2], special_tokens=True)
        backend.add_tokens(CONTROL[2:])
    backend.chat_template = "{{ messages }}" + TAG
    return backend


@pytest.fixture(scope="module", params=["byte_model", "piece_model"])
def pair(request):
    folder = request.getfixturevalue(request.param)
    return Tokenizer(load(folder, typed=True)), load(folder, typed=False)


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), max_size=3))
def test_an_escaped_token_is_tokenised_as_if_there_were_no_such_token(pair, texts):
    tokenizer, unaware = pair
    escaped = [tokenizer.control_tokens.escape(text, 99)[0] for text in texts]
    expected = unaware.encode("<open>".join(texts), add_special_tokens=False)
    assert tokenizer.encode("<open>".join(escaped)) == expected


def test_the_templates_own_token_stays_one_beside_a_typed_one(pair):
    tokenizer, _ = pair
    for token in CONTROL:
        ids = tokenizer.encode(token + tokenizer.control_tokens.escape(token, 9)[0])
        assert ids.count(tokenizer.backend.convert_tokens_to_ids(token)) == 1
        assert tokenizer.decode(ids) == token * 2


def test_a_unigram_model_cannot_choose_the_token_from_its_own_pieces():
    pieces = [["<unk>", 0], ["</s>", 0], *([char, -5] for char in "</s>a")]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    core = tokenizers.Tokenizer.from_str(json.dumps({"model": model}))
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    ids = tokenizer.encode(tokenizer.control_tokens.escape("a</s>", 9)[0] + "</s>")
    assert tokenizer.backend.convert_ids_to_tokens(ids) == [*"a</s>", "</s>"]


@pytest.mark.parametrize("tokens", [1, 100, 40_000, 10**6])
def test_the_ending_of_a_long_text_has_the_ids_that_the_whole_has(pair, tokens):
    tokenizer, _ = pair
    typed = tokenizer.control_tokens.escape(SPECIAL, 1)[0]
    text = "".join(f"the dog {number} sleeps{typed}" for number in range(3000))
    ending = tokenizer.encode_ending(text, tokens, add_special_tokens=False)
    assert ending == tokenizer.encode(text)[-tokens:]
