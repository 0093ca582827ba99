"""Logprobs in their three wire forms: chat's, legacy completions', and vLLM's for prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ....engine.events import Event
from ....engine.results import TokenLogprob
from ....engine.tokenizer.tokenizer import Tokenizer
from ...http.responses import LOGPROB_FLOOR as FLOOR


@dataclass(frozen=True)
class TokenNames:
    tokenizer: Tokenizer | None

    def piece(self, token: int) -> bytes:
        return b"" if self.tokenizer is None else self.tokenizer.piece(token)

    def name(self, token: int) -> str:
        """A token as text. Part of a character is spelt in escapes, so tokens stay distinct."""
        if not (piece := self.piece(token)):
            return f"token_id:{token}"
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(events: Sequence[Event], token_names: TokenNames) -> dict[str, Any]:
    def entry(token: int, logprob: float, piece: bytes) -> dict[str, Any]:
        return {
            "token": token_names.name(token),
            "logprob": max(logprob, FLOOR),
            "bytes": list(piece),
        }

    content = [
        {
            # A hidden token, such as the end token, has no bytes, so the rest spell the content.
            **entry(scored.token_id, scored.logprob, event.piece),
            "top_logprobs": [
                entry(t, value, token_names.piece(t)) for t, value in scored.top.items()
            ],
        }
        for event in events
        if (scored := event.logprob)
    ]
    return {"content": content, "refusal": None}


def legacy_logprobs(
    tokens: Sequence[tuple[int, TokenLogprob | None, int]],
    alternatives: int,
    token_names: TokenNames,
) -> dict[str, Any]:
    """Each of `tokens` is an id, its logprobs (none for a prompt's first) and its text offset."""

    def top_map(scored: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in _with_chosen(scored, alternatives).items():
            top.setdefault(
                token_names.name(token), max(value, FLOOR)
            )  # two ids may share a spelling
        return top

    return {
        "tokens": [token_names.name(token) for token, _, _ in tokens],
        "token_logprobs": [scored and max(scored.logprob, FLOOR) for _, scored, _ in tokens],
        "top_logprobs": [scored and top_map(scored) for _, scored, _ in tokens],
        "text_offset": [offset for _, _, offset in tokens],
    }


def prompt_logprobs(
    prompt: Sequence[TokenLogprob | None], alternatives: int, token_names: TokenNames
) -> list[dict[str, Any] | None]:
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

    return [scored and entries(scored) for scored in prompt]


def _with_chosen(scored: TokenLogprob, alternatives: int) -> dict[int, float]:
    """The best alternatives, and then the token itself if it is not among them: best first."""
    return dict(islice(scored.top.items(), alternatives)) | {scored.token_id: scored.logprob}
