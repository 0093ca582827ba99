"""Keeps a control token that someone typed, such as `<|im_end|>`, from being read as one.

A prompt is one string, in which a template's own tokens and typed ones would look alike. So typed
ones are escaped before the template runs, and the escapes are tokenised as the text they stand for.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

_TAG = re.compile(r"<\S+>|\[\S+]")
_BARRED_TAG = re.compile(r"<[|\uff5c]\S*>|<\S*[|\uff5c]>")  # with a plain or a full-width bar


def nonce() -> str:
    """A word that no text holds. It is digits, which pass unchanged through any Jinja filter."""
    return str(10**19 + secrets.randbelow(9 * 10**19))


class ControlTokens:
    """The special tokens, and the other added tags that give a conversation its structure.

    Qwen's `<tool_response>` and DeepSeek's turn markers are not special. Other added tokens, such
    as runs of spaces and HTML tags, are ordinary text.
    """

    def __init__(self, backend: Any, markers: Collection[str]) -> None:
        self._core, self._added = backend.backend_tokenizer, backend.added_tokens_decoder
        self._unknown_id, template = backend.unk_token_id, str(backend.chat_template)
        self._ids = {
            token.content: index
            for index, token in self._added.items()
            if token.special
            or token.content in markers
            or _BARRED_TAG.fullmatch(token.content)
            or (_TAG.fullmatch(token.content) and token.content in template)
        }
        self._any_token = re.compile(_any_of(self._ids) if self._ids else "(?!)")
        self._escape_prefix, self._alias_prefix = nonce(), nonce()
        self._any_escape = re.compile(self._escape_prefix + r"(\d{8})")

    def escape(self, text: str, most: int) -> tuple[str, int]:
        """Escapes the first `most` control tokens of a text, and says how many it found."""
        return self._any_token.subn(
            lambda found: f"{self._escape_prefix}{self._ids[found[0]]:08}", text, most
        )

    def has_escapes(self, text: str) -> bool:
        return self._escape_prefix in text

    def unescape(self, text: str) -> str:
        return self._any_escape.sub(lambda found: self._added[int(found[1])].content, text)

    def encode(self, text: str) -> list[int]:
        """Tokenises a text with escapes in one pass, so that they merge with their neighbours."""
        twin, real_ids = self._twin
        aliased = self._any_token.sub(lambda found: self._alias(found[0]), text)
        (encoded,) = twin.encode_batch([self.unescape(aliased)], add_special_tokens=False)
        return [
            real
            for token in encoded.ids
            for real in ([real_ids[token]] if token in real_ids else self._as_text(token))
        ]

    def _as_text(self, token: int) -> list[int]:
        """A Unigram model has the control tokens among its own pieces, and may choose one."""
        added = self._added.get(token)
        if added is None or added.content not in self._ids or token == self._unknown_id:
            return [token]
        return [piece.id for char in added.content for piece in self._core.model.tokenize(char)]

    def _alias(self, content: str) -> str:
        return f"<{self._alias_prefix}{self._ids[content]}>" if content in self._ids else content

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that shares the model, but knows each control token only by a secret alias.

        The dict maps its added tokens' ids to the real ones.
        """
        twin = tokenizers.Tokenizer(self._core.model)
        twin.normalizer, twin.pre_tokenizer = self._core.normalizer, self._core.pre_tokenizer
        flags = "single_word", "lstrip", "rstrip", "normalized"
        aliases = {
            index: tokenizers.AddedToken(
                self._alias(token.content), **{flag: getattr(token, flag) for flag in flags}
            )
            for index, token in self._added.items()
        }
        twin.add_tokens(list(aliases.values()))
        return twin, {twin.token_to_id(alias.content): index for index, alias in aliases.items()}


def _any_of(words: Iterable[str]) -> str:
    """A regex for the longest of `words`. It is a trie, since there may be thousands of them."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
