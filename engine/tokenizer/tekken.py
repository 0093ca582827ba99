"""What transformers must be told to read Mistral's Tekken tokenizers as Mistral does."""

import json
from pathlib import Path
from typing import Any

_MODEL_TYPES = "mistral", "mistral3", "ministral"  # of ours, those that transformers will correct
_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def is_convertible(folder: Path) -> bool:
    """The first files list no special tokens, which only mistral-common then knows."""
    return bool(_read(folder / "tekken.json").get("special_tokens"))


def tekken_options(folder: Path, converts: bool) -> dict[str, Any]:
    """Options for `AutoTokenizer`. `converts` says that tekken.json is the only vocabulary."""
    # Where mistral-common is installed it would be preferred, and it has no chat template.
    options = {"mistral_format": False} if (folder / "tekken.json").is_file() else {}
    if converts:
        # The conversion has the right regex, but neither names these tokens nor adds the first.
        stated = _read(folder / "tokenizer_config.json")
        absent = {key: value for key, value in _SPECIAL_TOKENS.items() if key not in stated}
        return options | absent | {"fix_mistral_regex": False}
    return options | ({"fix_mistral_regex": True} if _has_tekken_vocabulary(folder) else {})


def _has_tekken_vocabulary(folder: Path) -> bool:
    """Some such tokenizer.json files were published with another tokenizer's regex.

    transformers would put Tekken's into any large tokenizer of a Mistral, even a borrowed one. So
    we look for Tekken's layout: 1,000 special tokens, and then the bytes in order.
    """
    if _read(folder / "config.json").get("model_type") not in _MODEL_TYPES:
        return False
    vocab = _read(folder / "tokenizer.json").get("model", {}).get("vocab")
    return isinstance(vocab, dict) and all(vocab.get(chr(b)) == 1000 + b for b in range(33, 127))


def _read(path: Path) -> dict[str, Any]:
    """A file that is absent or damaged says nothing here. Its own reader reports it."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
