"""The base of every request body: strict types, and a report of the fields that we do not take."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler

from ...sampling.errors import InvalidRequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")
MOST_NAMES = 32
LOG_INTERVAL_SECONDS = 10.0


def _stopping_at_first_error(schema: Any) -> Any:
    """Makes lists and dicts fail fast, or a million wrong items would give a million errors."""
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


def required(value: T | None, path: str) -> T:
    if value is None:
        raise InvalidRequestError(path, f"{path} is required")
    return value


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
    """Returns the header that names a body's undeclared fields, and logs them now and then."""
    global _next_log_time
    names = list(dict.fromkeys([*also, *_undeclared(body)]))[:MOST_NAMES]
    if not names:
        return {}
    safe = ", ".join(re.sub(r"[^A-Za-z0-9_.-]", "_", name[:64]) or "_" for name in names)
    if time.monotonic() >= _next_log_time:
        _next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
        logger.warning("Ignoring fields that this route does not take: %s", safe)
    return {"x-ignored-fields": safe}
