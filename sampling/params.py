"""What a request may ask of the sampler, and the range of each option."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from .errors import (
    InvalidRequestError,
    check_boolean,
    check_integer,
    check_list,
    check_number,
    check_text,
    check_token_ids,
    refuse,
)
from .grammar.spec import check_structured_outputs
from .repetition import check_repetition_detection

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_BIAS_ENTRIES = 1024
MAX_BAD_WORD_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STRING_LENGTH = 1024
BAN = -100.0


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's options. `None` means unset, and the engine's default applies.

    A value out of range raises `InvalidRequestError`. docs/sampling.md describes each option.
    """

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode | None = None

    structured_outputs: Mapping[str, Any] | None = None
    repetition_detection: Mapping[str, int] | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        # Each check returns its own copy, so a caller's later edits cannot reach a running request.
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)


def _check_strings(field: str, value: Any, most: int) -> tuple[str, ...]:
    strings = tuple(check_text(field, item) for item in check_list(field, value, most))
    for string in strings:
        if not 0 < len(string) <= MAX_STRING_LENGTH:
            raise refuse(field, f"strings of 1 to {MAX_STRING_LENGTH:,} characters", string)
    return strings


def _check_stop(field: str, value: Any) -> tuple[str, ...]:
    return _check_strings(field, [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)


def _check_allowed(field: str, value: Any) -> tuple[int, ...]:
    if not (ids := check_token_ids(field, value)):
        raise InvalidRequestError(field, f"{field} is empty, so no token could be drawn")
    return ids


def _check_bias(field: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise refuse(field, "a map from token id to bias", value)
    bias = {}
    for key, amount in check_list(field, value.items(), MAX_BIAS_ENTRIES):
        try:
            token = int(str(key))  # JSON keys are strings
        except ValueError:
            raise refuse(field, "keyed by token ids", key) from None
        bias[token] = check_number(field, amount, BAN, -BAN)
    return bias


def check_logprobs_mode(field: str, value: Any) -> LogprobsMode:
    if value not in get_args(LogprobsMode):
        raise refuse(field, " or ".join(get_args(LogprobsMode)), value)
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "n": partial(check_integer, low=1, high=MAX_CHOICES),
    "temperature": partial(check_number, low=0, high=100),
    "top_k": partial(check_integer, low=-1),
    "top_p": partial(check_number, low=0, high=1, above=True),
    "min_p": partial(check_number, low=0, high=1),
    "seed": partial(check_integer, low=-(2**63), high=2**63 - 1),
    "repetition_penalty": partial(check_number, low=0, high=math.inf, above=True),
    "frequency_penalty": partial(check_number, low=-2, high=2),
    "presence_penalty": partial(check_number, low=-2, high=2),
    "logit_bias": _check_bias,
    "allowed_token_ids": _check_allowed,
    "bad_words": partial(_check_strings, most=MAX_BAD_WORD_TOKENS),
    "max_tokens": partial(check_integer, low=0),
    "min_tokens": partial(check_integer, low=0),
    "stop": _check_stop,
    "stop_token_ids": check_token_ids,
    "ignore_eos": check_boolean,
    "include_stop_str_in_output": check_boolean,
    "skip_special_tokens": check_boolean,
    "top_logprobs": partial(check_integer, low=0, high=MAX_TOP_LOGPROBS),
    "prompt_logprobs": partial(check_integer, low=0, high=MAX_TOP_LOGPROBS),
    "logprobs_mode": check_logprobs_mode,
    "structured_outputs": check_structured_outputs,
    "repetition_detection": check_repetition_detection,
    "cache_salt": lambda field, value: _check_strings(field, [value], 1)[0],
}
