"""What request bodies share: the sampling fields, and the handling of fields we do not take."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler

from ..sampling.errors import InvalidRequestError
from ..sampling.params import LogprobsMode

logger = logging.getLogger(__name__)

T = TypeVar("T")
MOST_NAMES = 32
LOG_INTERVAL_SECONDS = 10.0


def _stopping_at_first_error(schema: Any) -> Any:
    """Otherwise a list of a million wrong items is answered with a million errors."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            _stopping_at_first_error(inner)
    return schema


class WireModel(BaseModel):
    """Undeclared fields are kept only so that they can be reported. No route reads them."""

    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _stopping_at_first_error(handler(source))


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


class TextPart(WireModel):
    type: str = Field(description="Only text is supported.")
    text: str | None = Field(None, description="The part's text.")


def join_text(content: str | Sequence[TextPart] | None, path: str) -> str:
    """Every protocol joins parts alike, so that one turn is one prompt on all of them."""
    if isinstance(content, str | None):
        return content or ""
    return "\n".join(text_of(part, f"{path}[{index}]") for index, part in enumerate(content))


def text_of(part: TextPart, path: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise InvalidRequestError(path, f"{path}: only text is supported, not {part.type[:40]!r}")
    return required(part.text, f"{path}.text")


def required(value: T | None, path: str) -> T:
    if value is None:
        raise InvalidRequestError(path, f"{path} is required")
    return value


def _undeclared(value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(value, WireModel):
        yield from (prefix + name for name, v in (value.model_extra or {}).items() if v is not None)
        for name, inner in vars(value).items():
            yield from _undeclared(inner, f"{prefix}{name}.")
    elif isinstance(value, list) and value and isinstance(value[0], WireModel):
        for item in value:
            yield from _undeclared(item, prefix)


_next_log_time = 0.0


def report_ignored(body: WireModel, also: Iterable[str] = ()) -> dict[str, str]:
    """The header that names the body's undeclared fields. Also logs them, at a bounded rate."""
    global _next_log_time
    names = list(dict.fromkeys([*also, *_undeclared(body)]))[:MOST_NAMES]
    if not names:
        return {}
    safe = ", ".join(re.sub(r"[^A-Za-z0-9_.-]", "_", name[:64]) or "_" for name in names)
    if time.monotonic() >= _next_log_time:
        _next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
        logger.warning("Ignoring fields that this route does not take: %s", safe)
    return {"x-ignored-fields": safe}
