"""The sampling options, as fields of request bodies."""

from typing import Any

from pydantic import Field

from ...sampling.params import LogprobsMode
from .base import WireModel


class DrawFields(WireModel):
    """Each is the field of `SamplingParams` of that name, which checks its range. Null is unset."""

    temperature: float | None = Field(None, description="0 to 100; 0 is greedy.")
    top_k: int | None = Field(None, description="Keep the k best tokens; 0 and -1 keep all.")
    top_p: float | None = Field(None, description="Keep the best tokens up to this probability.")
    min_p: float | None = Field(None, description="Drop tokens below this share of the best one's.")
    seed: int | None = Field(None, description="A signed 64-bit integer; fresh if unset.")
    repetition_penalty: float | None = Field(None, description="Above 0; covers prompt and output.")
    frequency_penalty: float | None = Field(None, description="-2 to 2, for each use so far.")
    presence_penalty: float | None = Field(None, description="-2 to 2, once used in the output.")
    logit_bias: dict[str, float] | None = Field(None, description="By token id; -100 is a ban.")
    allowed_token_ids: list[int] | None = Field(None, description="Draw only from these.")
    bad_words: list[str] | None = Field(None, description="Words that the output may not complete.")
    min_tokens: int | None = Field(None, description="Tokens to generate before any stop applies.")
    ignore_eos: bool | None = Field(None, description="Go on past the model's end tokens.")
    repetition_detection: dict[str, int | None] | None = Field(
        None, description="Stop at a loop: max_pattern_size, min_pattern_size, min_count."
    )
    cache_salt: str | None = Field(None, description="Prefixes are shared only within one salt.")

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in DrawFields.model_fields}


class SamplingFields(DrawFields):
    """The further options of the routes that deal in tokens."""

    n: int | None = Field(None, description="Choices for each prompt, 1 to 128.")
    max_tokens: int | None = Field(None, description="The most tokens to generate.")
    stop: str | list[str] | None = Field(None, description="Strings that end the output.")
    stop_token_ids: list[int] | None = Field(None, description="Tokens that end the output.")
    include_stop_str_in_output: bool | None = Field(None, description="Keep what ended the text.")
    skip_special_tokens: bool | None = Field(None, description="Hide special tokens (the default).")
    logprobs_mode: LogprobsMode | None = Field(None, description="Before or after the options.")

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingFields.model_fields}
