"""The sampling options. Each one's default, range and help are declared here and nowhere else.

The routes' fields, the operator's defaults and the playground's controls are made from `OPTIONS`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, get_args

from .checks import (
    BOOLEAN,
    Checked,
    Integer,
    Number,
    OneOf,
    ValueType,
    check_list,
    check_text,
    check_token_ids,
)
from .constraints import check_structured_outputs
from .errors import invalid, refuse
from .repetition import check_repetition_detection

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_BIAS_ENTRIES = 1024
MAX_BAD_WORD_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STRING_LENGTH = 1024
NO_LIMIT = -1  # as max_tokens
BAN = -100.0  # the logit bias that rules a token out


@dataclass(frozen=True)
class Option:
    default: Any  # applies when neither the request nor the operator sets the option
    type: ValueType
    help: str
    group: str | None = "Sampling"  # its heading in the playground; `None` gives it no control
    example: str = ""
    configurable: bool = False  # generation_config.json and the operator may change the default
    in_sampler: bool = True  # false if the loop around `sample` applies it


def option(default: Any, type: ValueType, help: str, **details: Any) -> Any:
    """Declares a field of `SamplingParams`. `details` are the other fields of `Option`."""
    return field(default=None, metadata={"option": Option(default, type, help, **details)})


def _check_strings(field: str, value: Any, most: int) -> tuple[str, ...]:
    strings = tuple(check_text(field, item) for item in check_list(field, value, most))
    for string in strings:
        if not 0 < len(string) <= MAX_STRING_LENGTH:
            raise refuse(field, f"strings of 1 to {MAX_STRING_LENGTH:,} characters", string)
    return strings


def _check_stop(field: str, value: Any) -> tuple[str, ...]:
    return _check_strings(field, [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)


def _check_salt(field: str, value: Any) -> str:
    return _check_strings(field, [value], 1)[0]


def _check_allowed(field: str, value: Any) -> tuple[int, ...]:
    if not (ids := check_token_ids(field, value)):
        raise invalid(field, " is empty, so no token could be drawn")
    return ids


def _check_bias(field: str, value: Any) -> dict[int, float]:
    """llama.cpp's clients send a list of pairs, in which false is a ban."""
    pairs = value.items() if isinstance(value, Mapping) else value
    if not isinstance(value, Mapping | list | tuple):
        raise refuse(field, "a map from token id to bias", value)
    bias, amounts = {}, Number(BAN, -BAN)
    for pair in check_list(field, pairs, MAX_BIAS_ENTRIES):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise refuse(field, "a map from token id to bias, or a list of such pairs", pair)
        key, amount = pair
        try:
            token = int(str(key).removesuffix(".0"))  # JSON keys are strings
        except ValueError:
            raise refuse(field, "keyed by token ids", key) from None
        bias[token] = BAN if amount is False else amounts.check(field, amount)
    return bias


_TOKENS, _ENDING, _LOGPROBS = "Tokens (as JSON)", "Ending", "Probabilities"


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's options. `None` means unset, and the engine's default applies.

    A value out of range raises `InvalidRequestError`. docs/sampling.md describes each option.
    """

    n: int | None = option(1, Integer(1, MAX_CHOICES), "Choices for each prompt.", group=None)
    temperature: float | None = option(
        1.0, Number(0, 100), "Divides the logits; 0 is greedy.", configurable=True
    )
    top_k: int | None = option(
        0, Integer(-1), "Keep the k best tokens; 0 and -1 keep all.", configurable=True
    )
    top_p: float | None = option(
        1.0,
        Number(0, 1),
        "Keep the best tokens up to this probability; 0 keeps the best one.",
        configurable=True,
    )
    min_p: float | None = option(
        0.0, Number(0, 1), "Drop tokens below this share of the best one's.", configurable=True
    )
    seed: int | None = option(
        None, Integer(-(2**63), 2**63 - 1), "Fixes the draws; fresh if unset.", example="fresh"
    )

    repetition_penalty: float | None = option(
        1.0,
        Number(0, math.inf, above=True),
        "Scales the logits of tokens in the prompt or the output.",
        configurable=True,
    )
    frequency_penalty: float | None = option(
        0.0, Number(-2, 2), "Subtracted for each use in the output so far.", configurable=True
    )
    presence_penalty: float | None = option(
        0.0, Number(-2, 2), "Subtracted once a token is in the output.", configurable=True
    )
    logit_bias: Mapping[int, float] | None = option(
        {},
        Checked(dict[str, float] | list[list[Any]], _check_bias),
        "Added to the logits, by token id; -100 is a ban.",
        group=_TOKENS,
        example='{"42": -100}',
    )
    allowed_token_ids: Sequence[int] | None = option(
        None,
        Checked(list[int], _check_allowed),
        "Draw only from these.",
        group=_TOKENS,
        example="[42, 43]",
    )
    bad_words: Sequence[str] | None = option(
        (),
        Checked(list[str], partial(_check_strings, most=MAX_BAD_WORD_TOKENS)),
        "Words that the output may not complete.",
        group=_TOKENS,
        example='["delve"]',
    )

    max_tokens: int | None = option(
        None,
        Integer(NO_LIMIT),
        "The most tokens to generate; -1 is no limit.",
        group=_ENDING,
        in_sampler=False,
    )
    min_tokens: int | None = option(
        0, Integer(0), "Tokens to generate before any stop applies.", group=_ENDING
    )
    stop: str | Sequence[str] | None = option(
        (),
        Checked(str | list[str], _check_stop),
        "Strings that end the output.",
        group=_ENDING,
        example='["END"]',
        in_sampler=False,
    )
    stop_token_ids: Sequence[int] | None = option(
        (),
        Checked(list[int], check_token_ids),
        "Tokens that end the output.",
        group=_ENDING,
        example="[42]",
    )
    ignore_eos: bool | None = option(
        False, BOOLEAN, "Go on past the model's end tokens.", group=_ENDING
    )
    include_stop_str_in_output: bool | None = option(
        False, BOOLEAN, "Keep what ended the text.", group=_ENDING, in_sampler=False
    )
    skip_special_tokens: bool | None = option(
        True, BOOLEAN, "Hide special tokens (the default).", group=_ENDING, in_sampler=False
    )

    top_logprobs: int | None = option(
        None,
        Integer(0, MAX_TOP_LOGPROBS),
        "Report each token's logprob, with this many alternatives.",
        group=_LOGPROBS,
    )
    prompt_logprobs: int | None = option(
        None,
        Integer(0, MAX_TOP_LOGPROBS),
        "Report each prompt token's logprob, with this many alternatives.",
        group=None,
        in_sampler=False,
    )
    logprobs_mode: LogprobsMode | None = option(
        "raw_logprobs",
        OneOf(get_args(LogprobsMode)),
        "Whether logprobs are taken before or after the options.",
        group=_LOGPROBS,
    )

    structured_outputs: Mapping[str, Any] | None = option(
        {},
        Checked(dict[str, Any], check_structured_outputs),
        "One of json, json_object, regex, choice, grammar and structural_tag.",
        group=None,
        in_sampler=False,
    )
    repetition_detection: Mapping[str, int] | None = option(
        {},
        Checked(dict[str, int | None], check_repetition_detection),
        "Stop at a loop: max_pattern_size, min_pattern_size, min_count.",
        group=_ENDING,
        example='{"max_pattern_size": 20, "min_count": 5}',
        configurable=True,
        in_sampler=False,
    )
    cache_salt: str | None = option(
        None,
        Checked(str, _check_salt),
        "Prefixes are shared only within one salt.",
        group=None,
        in_sampler=False,
    )
    priority: int | None = option(
        0,
        Integer(-(2**63), 2**63 - 1),
        "A lower number starts sooner, and is preempted later.",
        group=None,
        in_sampler=False,
    )

    def __post_init__(self) -> None:
        # Each check returns its own copy, so a caller's later edits cannot reach a running request.
        for name, declared in OPTIONS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, declared.type.check(name, value))
        if self.max_tokens == NO_LIMIT:
            object.__setattr__(self, "max_tokens", None)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(SamplingParams)}
CONFIGURABLE = tuple(name for name, declared in OPTIONS.items() if declared.configurable)
_DEFAULTS = {name: declared.default for name, declared in OPTIONS.items()}


class ResolvedParams(SimpleNamespace):
    """The fields of `SamplingParams`, with the built-in default for each one that is not given."""

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - _DEFAULTS.keys():
            raise TypeError(f"no such sampling option: {min(unknown)}")
        super().__init__(**_DEFAULTS | values)


def resolve(*layers: SamplingParams) -> ResolvedParams:
    """Takes each option from the first layer that sets it. 0, False, [] and {} count as set."""
    chosen = {}
    for layer in reversed(layers):
        chosen |= {name: value for name, value in vars(layer).items() if value is not None}
    return ResolvedParams(**chosen)
