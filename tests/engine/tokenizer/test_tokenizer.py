from tokenloom.engine.tokenizer.tokenizer import Tokenizer


def test_a_tokenizer_that_cannot_be_read_is_named(tmp_path, caplog):
    assert (Tokenizer.load(tmp_path, None), caplog.text) == (None, "")
    (tmp_path / "tekken.json").write_text("{}")
    assert Tokenizer.load(tmp_path, None) is None
    assert "add a tokenizer.json" in caplog.text
