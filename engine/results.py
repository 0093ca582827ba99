"""What callers of the Python API get back."""

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]
# The number of updates so far, or the name that the last one was given.
WeightVersion = int | str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the best alternatives by token id, best first


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """What one token added to one choice. A choice's last delta has its `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    error: str | None
    weight_version: WeightVersion = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]  # with the token that ended it
    logprobs: list[TokenLogprob] | None  # one for each token, if `top_logprobs` was set
    finish_reason: FinishReason
    stop_reason: str | int | None  # a stop string, a stop token id or "repetition_detected"
    error: str | None  # the cause, when `finish_reason` is "error"
    weight_version: WeightVersion = 0  # of the weights that made its last token
    message: dict[str, Any] | None = None  # from `chat`: the reply, parsed into OpenAI's form


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprob | None] | None  # the first token has none
    cached_tokens: int
    choices: list[Choice]
    weight_version: WeightVersion = 0  # of the weights that made the last token of any choice
