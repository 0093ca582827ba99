"""The base of every request body: strict types, and a report of the fields that we do not take."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import core_schema

from ...sampling.errors import InvalidRequestError
from .files import text_of_file

logger = logging.getLogger(__name__)

T = TypeVar("T")
MOST_NAMES = 32
SLICE = 2**16
LOG_INTERVAL_SECONDS = 10.0
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "text-plain")


def _whole_number(integer: Any) -> Any:
    """Takes 2.0 as 2, since many languages have one type of number, but not 2.5, true or "2".

    It calls no Python, so a million token ids stay quick. OpenAPI still shows the plain integer.
    """
    number = core_schema.union_schema(
        [core_schema.int_schema(strict=True), core_schema.float_schema(strict=True)],
        mode="left_to_right",
        custom_error_type="int_type",
    )
    lenient = core_schema.chain_schema([number, integer | {"strict": False}])
    return core_schema.json_or_python_schema(integer, lenient)


def _integers(value: Any, check: Callable[[Any], Any]) -> Any:
    """Checks a long list in slices, since no other thread runs during a check."""
    if type(value) is list and len(value) > SLICE:
        with suppress(ValidationError):  # only a check of the whole gives the right index
            slices = (value[start : start + SLICE] for start in range(0, len(value), SLICE))
            return [each for own in slices for each in check(own)]
    return check(value)


def _for_the_wire(schema: Any) -> Any:
    """Edits a Pydantic schema in place. Models that were edited already may be part of it."""
    match schema:
        case {"type": "json-or-python" | "function-wrap"}:
            return schema
        case {"type": "int"}:
            lenient = _whole_number(dict(schema))
            schema.clear()
            schema.update(lenient)
            return schema
        case {"type": "list", "items_schema": {"type": "int"}, **others} if not others:
            checked: Any = dict(schema, fail_fast=True)
            _for_the_wire(checked["items_schema"])
            schema.clear()
            schema.update(core_schema.no_info_wrap_validator_function(_integers, checked))
            return schema
        case {"type": "list" | "dict"}:  # or a million wrong items would give a million errors
            schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            _for_the_wire(inner)
    return schema


class WireModel(BaseModel):
    """Undeclared fields are kept only so that they can be reported. No route reads them."""

    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _for_the_wire(handler(source))

    @property
    def undeclared(self) -> list[str]:
        """The paths of the first such fields, at any depth. They are found only once."""
        # Under Python 3.11, all bodies would share the lock of a `cached_property`.
        if "_undeclared" not in vars(self):
            vars(self).update(_undeclared=list(dict.fromkeys(_undeclared(self)))[:MOST_NAMES])
        return vars(self)["_undeclared"]

    def unread_fields(self) -> list[str]:
        """A model that stands for several types adds the fields that its own type does not read."""
        return [name for name, value in (self.model_extra or {}).items() if value is not None]


def required(value: T | None, path: str) -> T:
    if value is None:
        raise InvalidRequestError(path, f"{path} is required")
    return value


class TextPart(WireModel):
    type: str = Field("text", description="Only parts that hold text are supported.")
    text: str | None = Field(None, description="The part's text.")
    refusal: str | None = Field(None, description="A refusal's text.")
    filename: str | None = Field(None, description="A file's name, which the model sees.")
    file_data: str | None = Field(None, description="A text file, as a data URL or in base64.")


def join_text(content: str | Sequence[TextPart] | None, path: str) -> str:
    """Every protocol joins parts alike, so that one turn is one prompt on all of them."""
    if isinstance(content, str | None):
        return content or ""
    return "\n".join(text_of(part, f"{path}[{index}]") for index, part in enumerate(content))


def text_of(part: TextPart, path: str) -> str:
    if part.type in TEXT_TYPES:
        return required(part.text, f"{path}.text")
    if part.type == "refusal":
        return required(part.refusal, f"{path}.refusal")
    if part.type in ("file", "input_file"):
        if part.file_data is None:
            message = f"{path}: files are neither stored nor fetched here; send text as file_data"
            raise InvalidRequestError(path, message)
        return join_lines(part.filename, text_of_file(part.file_data, path))
    raise InvalidRequestError(path, f"{path}: only text is supported, not {part.type[:40]!r}")


def join_lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _undeclared(value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(value, WireModel):
        yield from (prefix + name for name in value.unread_fields())
        for name, inner in vars(value).items():
            yield from _undeclared(inner, f"{prefix}{name}.")
    elif isinstance(value, list) and value and isinstance(value[0], WireModel):
        for item in value:
            yield from _undeclared(item, prefix)


_next_log_time = 0.0


def report_ignored(body: WireModel, also: Iterable[str] = ()) -> dict[str, str]:
    """Returns the header that names a body's undeclared fields, and logs them now and then."""
    global _next_log_time
    names = list(dict.fromkeys([*also, *body.undeclared]))[:MOST_NAMES]
    if not names:
        return {}
    safe = ", ".join(re.sub(r"[^A-Za-z0-9_.-]", "_", name[:64]) or "_" for name in names)
    if time.monotonic() >= _next_log_time:
        _next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
        logger.warning("Ignoring fields that this route does not take: %s", safe)
    return {"x-ignored-fields": safe}
