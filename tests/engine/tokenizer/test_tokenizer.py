import base64
import json

import pytest
import tokenizers
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tokenloom.engine.tokenizer.tokenizer import Tokenizer


def test_a_tokenizer_that_cannot_be_read_is_named(tmp_path, caplog):
    assert (Tokenizer.load(tmp_path, None), caplog.text) == (None, "")
    (tmp_path / "tekken.json").write_text("{}")
    assert Tokenizer.load(tmp_path, None) is None
    assert "add a tokenizer.json" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "first_byte", "pieces"),
    [("mistral3", 1000, ["1", "2"]), ("mistral", 0, ["12"]), ("llama", 1000, ["12"])],
    ids=["Tekken", "a Mistral with another's tokenizer", "another model"],
)
def test_only_mistrals_tekken_gets_its_regex_corrected(model_type, first_byte, pieces, tmp_path):
    """Tekken's regex takes digits one at a time. transformers corrects only large vocabularies."""
    names = [f"<{index}>" for index in range(100_001)]
    names[first_byte : first_byte + 257] = [*map(bytes_to_unicode().get, range(256)), "12"]
    vocab = {name: index for index, name in enumerate(names)}
    saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("1", "2")]))
    split = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    saved.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    saved.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert Tokenizer.load(tmp_path, None).encode("12") == [vocab[piece] for piece in pieces]


@pytest.mark.parametrize("model_type", ["mistral", "mistral3"])
def test_a_lone_tekken_json_is_converted(model_type, tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": r"\p{L}+|.", "default_num_special_tokens": 10},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": i, "token_str": name} for i, name in enumerate(specials)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer.load(tmp_path, "{{ bos_token }}[INST]{{ messages[0].content }}")
    assert tokenizer.encode("hi!", add_special_tokens=True) == [1, 266, 10 + ord("!")]
    assert tokenizer.encode(tokenizer.render([{"role": "user", "content": "hi"}])) == [1, 3, 266]
    assert (tokenizer.end_token_id, tokenizer.piece(266)) == (2, b"hi")
    assert 3 in tokenizer.special_ids
