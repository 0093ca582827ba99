"""Logprobs in their three wire forms: chat's, legacy completions', and vLLM's for prompts."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import orjson

from ....engine.events import Event, unpack_logprobs
from ....engine.messages import logprob_bytes
from ....engine.results import TokenLogprob
from ....engine.tokenizer.tokenizer import Tokenizer
from ...http.encoding import ITEMS_AT_ONCE, Encoded, lean_list
from ...http.responses import LOGPROB_FLOOR as FLOOR


class TokenNames:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.name, self.template = cache(self._name), cache(self._template)

    def _piece(self, token: int) -> bytes:
        return self._tokenizer.piece(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        """A token as text. Part of a character is spelt in escapes, so tokens stay distinct."""
        if not (piece := self._piece(token)):
            return f"token_id:{token}"
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _template(self, token: int, hidden: bool = False) -> bytes:
        """Chat's entry for a token, with a %b for its logprob, and without its closing brace."""
        name, piece = orjson.dumps(self.name(token)), [] if hidden else list(self._piece(token))
        fields = name.replace(b"%", b"%%"), orjson.dumps(piece)
        return b'{"token":%b,"logprob":%%b,"bytes":%b' % fields


token_names = lru_cache(1)(TokenNames)


def _floored(logprobs: tuple[float, ...]) -> tuple[float, ...]:
    return logprobs if min(logprobs) >= FLOOR else tuple(max(each, FLOOR) for each in logprobs)


def chat_logprobs(events: Sequence[Event], token_names: TokenNames) -> dict[str, Any]:
    """A stream spends most of its time here, so each entry is filled in from templates."""
    template, entries = token_names.template, []
    for event in events:
        if event.packed_logprobs:
            logprobs, ids = unpack_logprobs(event.packed_logprobs)
            # A hidden token, such as the end token, has no bytes, so the rest spell the content.
            own = template(event.token_id) if event.piece else template(event.token_id, True)
            top = b"},".join(map(template, ids)) + b"}" if ids else b""
            numbers = orjson.dumps(_floored(logprobs))[1:-1].split(b",")
            entries.append(b'%b,"top_logprobs":[%b]}' % (own, top) % (*numbers,))
    if len(entries) <= ITEMS_AT_ONCE:
        return {"content": Encoded([b"[%b]" % b",".join(entries)]), "refusal": None}
    return {"content": lean_list(Encoded([each]) for each in entries), "refusal": None}


def legacy_logprobs(
    tokens: Sequence[tuple[int, bytes, int]], alternatives: int, token_names: TokenNames
) -> dict[str, Any]:
    """Each of `tokens` is an id, its packed logprobs (none for a prompt's first) and its offset."""
    name, size, own = token_names.name, logprob_bytes(alternatives), []

    def top_map(token: int, packed: bytes) -> dict[str, float] | None:
        if not packed:
            return own.append(None)
        logprobs, ids = unpack_logprobs(packed[:size])
        logprobs = _floored(logprobs)
        own.append(logprobs[0])
        top: dict[str, float] = {}
        for each, value in zip((*ids, token), (*logprobs[1:], logprobs[0]), strict=True):
            top.setdefault(name(each), value)  # two ids may share a spelling
        return top

    ids, packed, offsets = zip(*tokens, strict=True) if tokens else ((), (), ())
    top = lean_list(map(top_map, ids, packed))
    names = list(map(name, ids))
    return {"tokens": names, "token_logprobs": own, "top_logprobs": top, "text_offset": offsets}


def prompt_logprobs(
    prompt: Sequence[TokenLogprob | None], alternatives: int, token_names: TokenNames
) -> Any:
    def entries(scored: TokenLogprob) -> dict[str, Any]:
        ranks = {token: rank for rank, token in enumerate(scored.top, 1)}
        return {
            str(token): {
                "logprob": max(value, FLOOR),
                "rank": ranks.get(token),
                "decoded_token": token_names.name(token),
            }
            for token, value in _with_chosen(scored, alternatives).items()
        }

    return lean_list(scored and entries(scored) for scored in prompt)


def _with_chosen(scored: TokenLogprob, alternatives: int) -> dict[int, float]:
    """The best alternatives, and then the token itself if it is not among them: best first."""
    top = scored.top
    return (dict(islice(top.items(), alternatives)) if len(top) > alternatives else top) | {
        scored.token_id: scored.logprob
    }
