"""Logprobs in their three wire forms: chat's, legacy completions', and vLLM's for prompts."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any

from ....engine.events import Event, unpack_logprobs
from ....engine.results import TokenLogprob
from ....engine.tokenizer.tokenizer import Tokenizer
from ...http.encoding import ITEMS_AT_ONCE, lean_list
from ...http.responses import LOGPROB_FLOOR as FLOOR

_has_logprobs = attrgetter("packed_logprobs")


class TokenNames:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.spell = cache(self._spell)

    def name(self, token: int) -> str:
        return self.spell(token)[0]

    def _spell(self, token: int) -> tuple[str, tuple[int, ...]]:
        """A token's text and bytes. Part of a character is spelt in escapes, to stay distinct."""
        if not (piece := self._tokenizer.piece(token) if self._tokenizer else b""):
            return f"token_id:{token}", ()
        try:
            return piece.decode(), tuple(piece)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece), tuple(piece)


token_names = lru_cache(1)(TokenNames)


def chat_logprobs(events: Sequence[Event], token_names: TokenNames) -> dict[str, Any]:
    spell = token_names.spell

    def entry(event: Event) -> dict[str, Any]:
        own, alternatives = unpack_logprobs(event.packed_logprobs)
        top = []
        for token, value in alternatives.items():
            name, piece = spell(token)
            top.append(
                {"token": name, "logprob": value if value > FLOOR else FLOOR, "bytes": piece}
            )
        name, piece = spell(event.token_id)
        # A hidden token, such as the end token, has no bytes, so the rest spell the content.
        piece = piece if event.piece else ()
        return {"token": name, "logprob": max(own, FLOOR), "bytes": piece, "top_logprobs": top}

    entries = map(entry, filter(_has_logprobs, events))
    content = list(entries) if len(events) < ITEMS_AT_ONCE else lean_list(entries)
    return {"content": content, "refusal": None}


def legacy_logprobs(
    tokens: Sequence[tuple[int, TokenLogprob | None, int]],
    alternatives: int,
    token_names: TokenNames,
) -> dict[str, Any]:
    """Each of `tokens` is an id, its logprobs (none for a prompt's first) and its text offset."""
    spell = token_names.spell

    def top_map(scored: TokenLogprob | None) -> dict[str, float] | None:
        if scored is None:
            return None
        top: dict[str, float] = {}
        for token, value in _with_chosen(scored, alternatives).items():
            # Two ids may share a spelling.
            top.setdefault(spell(token)[0], value if value > FLOOR else FLOOR)
        return top

    ids, scores, offsets = zip(*tokens, strict=True) if tokens else ((), (), ())
    return {
        "tokens": [spell(token)[0] for token in ids],
        "token_logprobs": [scored and max(scored.logprob, FLOOR) for scored in scores],
        "top_logprobs": lean_list(map(top_map, scores)),
        "text_offset": offsets,
    }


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
