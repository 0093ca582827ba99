"""The model's tokenizer: text to ids, conversations to text, and each token's bytes."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..errors import StartupError, first_line
from .control_tokens import ControlTokens
from .tekken import is_convertible, tekken_options

logger = logging.getLogger(__name__)

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_PROCESSOR_TEMPLATE = "chat_template.json"  # of multimodal models; AutoTokenizer does not read it
_SLICE = 2**16
_CUT_TOKENS = 64  # a bound on the extra tokens that come from tokenising a text in two slices
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()
# Each token that a reply parser must see, with a test of the chat templates under which it must.
Markers = Mapping[str, Callable[[str], bool]]


class Tokenizer:
    """Safe to use from several threads: nothing changes the backend's settings after loading."""

    def __init__(self, backend: Any, markers: Markers | None = None) -> None:
        self.backend, self._markers = backend, markers or {}
        self.size = max(backend.get_vocab().values()) + 1
        added = backend.added_tokens_decoder
        self.special_ids = frozenset(
            {*backend.all_special_ids, *(i for i, token in added.items() if token.special)}
        )
        self._specials = {i: token.content.encode() for i, token in added.items() if token.special}
        # The bytes that a token adds in the middle of a text. They may be part of a character.
        self.piece: Callable[[int], bytes] = cache(self._spell)
        self._added = {i: token.content for i, token in added.items()}
        steps = _decoder_steps(backend.backend_tokenizer.decoder)
        self._byte_level, self._byte_fallback = "ByteLevel" in steps, "ByteFallback" in steps
        self._anchor = backend.encode("a", add_special_tokens=False)[-1:]

    @classmethod
    def load(
        cls, folder: Path, chat_template: str | None, markers: Markers | None = None
    ) -> "Tokenizer | None":
        converts = not any((folder / name).is_file() for name in _FILES)
        if converts and not is_convertible(folder):
            if chat_template is not None:
                raise StartupError("--chat-template needs a tokenizer, and the model has none")
            if any((folder / name).is_file() for name in ("tokenizer_config.json", "tekken.json")):
                logger.warning(
                    "A tiktoken.model is not read, nor a tekken.json with no special_tokens; "
                    "add a tokenizer.json to %s",
                    folder,
                )
            return None
        from transformers import AutoTokenizer

        try:
            options = tekken_options(folder, converts)
            backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
            tokenizer = cls(backend, markers)
        except Exception as error:  # transformers and tokenizers raise every kind
            raise StartupError(
                f"cannot load the tokenizer in {folder}: {first_line(error)}"
            ) from None
        if chat_template is not None:
            from jinja2 import TemplateSyntaxError

            tokenizer.backend.chat_template = _read_template(chat_template)
            try:
                tokenizer.render([{"role": "user", "content": "a"}])
            except TemplateSyntaxError as error:
                raise StartupError(
                    f"--chat-template, line {error.lineno}: {first_line(error)}"
                ) from None
            except Exception:  # the template compiled, and may refuse this one conversation
                pass
        elif not tokenizer.has_chat_template and (folder / _PROCESSOR_TEMPLATE).is_file():
            tokenizer.backend.chat_template = _read_processor_template(folder / _PROCESSOR_TEMPLATE)
        _ = tokenizer.control_tokens  # its secrets must be drawn once, before threads share it
        return tokenizer

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.backend, {self._added[i] for i in self.marker_ids})

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The tokens that reply parsers must see, even if they are special."""
        template, tests = str(self.backend.chat_template), self._markers
        return frozenset(i for i, t in self._added.items() if t in tests and tests[t](template))

    @property
    def end_token_id(self) -> int | None:
        return self.backend.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    def starts_with_bos(self, text: str) -> bool:
        return bool(bos := self.backend.bos_token) and text.startswith(bos)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if self.control_tokens.has_escapes(text):  # only a chat's prompt has them
            return self.control_tokens.encode(text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_ending(self, text: str, tokens: int, *, add_special_tokens: bool) -> list[int]:
        """The last `tokens` ids of `encode(text)`, without tokenising all of a long text."""
        chars = _SLICE
        while True:
            ids = self.encode(text[-chars:], add_special_tokens=add_special_tokens)
            if chars >= len(text) or len(ids) >= tokens + _CUT_TOKENS:
                return ids[-tokens:]
            chars *= 2

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Counts a slice at a time, since tokenising takes about 100 bytes for each character."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += len(self.encode(text[start : start + _SLICE])) - _CUT_TOKENS
            if count > tokens:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode(text)` starts in the text."""
        encoded = self.backend(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return [start for start, _ in encoded["offset_mapping"]]

    def render(self, messages: Sequence[dict[str, Any]], **variables: Any) -> str:
        return self.backend.apply_chat_template(list(messages), tokenize=False, **variables)

    def _spell(self, token: int) -> bytes:
        if token in self._specials:
            return self._specials[token]
        if (name := self.backend.backend_tokenizer.id_to_token(token)) is None:
            return b""
        if self._byte_level:
            if token in self._added or not all(letter in _ALPHABET for letter in name):
                return name.encode()
            return bytes(_ALPHABET[letter] for letter in name)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decoders treat the start of a text specially, so the token is decoded after another.
        before = self.decode(self._anchor)
        return self.decode([*self._anchor, token])[len(before) :].encode()


def _read_processor_template(path: Path) -> str:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict) or not isinstance(content.get("chat_template"), str):
        raise StartupError(f"{path} has no chat_template; correct it, or pass --chat-template")
    return content["chat_template"]


def _read_template(template: str) -> str:
    """`template` is either Jinja or the path of a file that holds it."""
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(os.path.expanduser(template)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(
            f"--chat-template is neither Jinja nor a readable file: {error}"
        ) from None


def _decoder_steps(decoder: Any) -> set[str]:
    """The types of a decoder's steps. An empty tokenizer serialises it without the vocabulary."""
    import tokenizers

    if decoder is None:
        return set()
    holder = tokenizers.Tokenizer(tokenizers.models.BPE())
    holder.decoder = decoder
    description = json.loads(holder.to_str())["decoder"]
    return {step["type"] for step in description.get("decoders", [description])}
