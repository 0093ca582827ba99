"""Fills in the options that a request leaves unset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .params import LogprobsMode, SamplingParams


@dataclass(frozen=True, kw_only=True)
class ResolvedParams:
    """`SamplingParams` with nothing left unset. The values here are the built-in defaults."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # a fresh one

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None  # all
    bad_words: tuple[str, ...] = ()

    max_tokens: int | None = None  # to the end of the context
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    top_logprobs: int | None = None  # no logprobs; 0 is the chosen token's alone
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"

    structured_outputs: Mapping[str, Any] = field(default_factory=dict)
    repetition_detection: Mapping[str, int] = field(default_factory=dict)
    cache_salt: str | None = None


def resolve(*layers: SamplingParams) -> ResolvedParams:
    """For each option the first layer that sets it wins. 0, False, [] and {} are values."""
    chosen = {}
    for layer in reversed(layers):
        chosen |= {name: value for name, value in vars(layer).items() if value is not None}
    return ResolvedParams(**chosen)
