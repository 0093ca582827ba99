"""What `structured_outputs` may hold, and the limits that can be checked without compiling."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from .checks import check_boolean, check_list, check_text
from .errors import InvalidRequestError, invalid, refuse
from .pydantic_schema import schema_of

FIELD = "structured_outputs"
KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
MAX_CHARACTERS = 256_000
MAX_REGEX_CHARACTERS = 8_000
MAX_DEPTH = 64  # of JSON nesting; an object's property is two levels down


THINK_START, THINK_END = "<think>", "</think>"
# Whether a reply starts with reasoning. "open" means that the prompt has opened it.
Thinking = Literal["no", "optional", "open"]


class ReplyStructure(NamedTuple):
    """What a chat reply may hold besides its constrained text."""

    thinking: Thinking = "no"  # reasoning may come before the text
    calls: str = ""  # tool calls may replace the text; this is their structural-tag format, as JSON
    calls_prefix: str | tuple[str, ...] = ""  # a reply that starts with such a text holds calls
    think_tags: tuple[str, str] = (THINK_START, THINK_END)  # what opens and closes reasoning
    text_headers: tuple[str, ...] = ()  # one of these stands before the text, as in Harmony
    # Each starts a call, and ends reasoning that is still open. Without `calls`, the constraint
    # itself must be calls, or a sequence that ends with optional ones.
    call_heads: tuple[str, ...] = ()


class GrammarSource(NamedTuple):
    """A grammar in a form that xgrammar takes. The sandbox has seen that it compiles in time."""

    text: str
    is_tags: bool = False  # structural tags, and not EBNF
    has_users_ebnf: bool = False
    unenforced: tuple[str, ...] = ()  # the keywords of best-effort schemas that it passes over


class GrammarError(Exception):
    """Why a constraint cannot be enforced. The message does not name the request's field."""

    field = FIELD

    def for_request(self) -> InvalidRequestError:
        return invalid(self.field, f": {self}")


class ToolGrammarError(GrammarError):
    """The fault is in the tool calls that `ReplyStructure` permits beside the constraint."""

    field = "tools"


def check_structured_outputs(field: str, value: Any) -> dict[str, Any]:
    """Returns the one constraint that is set, if any. Schemas and tags become JSON text."""
    if not isinstance(value, Mapping):
        raise refuse(field, "an object", value)
    # Clients send other servers' switches, and `json_object`, as false. Those count as unset.
    given = {
        kind: source
        for kind, source in value.items()
        if source is not None and (source is not False or kind in set(KINDS) - {"json_object"})
    }
    if len(given) > 1 or not given.keys() <= set(KINDS):
        raise refuse(field, f"an object with one of the keys {', '.join(KINDS)}", list(given))
    return {kind: _check(field, kind, source) for kind, source in given.items()}


def _check(field: str, kind: str, source: Any) -> Any:
    match kind:
        case "json_object":
            return check_boolean(field, source)
        case "choice":
            choices = tuple(check_text(field, choice) for choice in check_list(field, source))
            if not choices:
                raise invalid(field, " has no choices")
            _check_size(field, sum(len(choice) + 1 for choice in choices), MAX_CHARACTERS)
            return choices
        case "regex" | "grammar":
            limit = MAX_REGEX_CHARACTERS if kind == "regex" else MAX_CHARACTERS
            _check_size(field, len(check_text(field, source)), limit)
            if kind == "grammar" and "\0" in source:  # xgrammar would stop reading there
                raise invalid(field, r" holds a NUL; write it as \x00")
            return source
        case _:
            return _as_json_text(field, source)


def _as_json_text(field: str, source: Any) -> str:
    too_deep = invalid(field, f" is nested more than {MAX_DEPTH} levels deep")
    if hasattr(source, "model_json_schema"):  # a Pydantic model
        source = schema_of(source)
    if isinstance(source, str):
        _check_size(field, len(source), MAX_CHARACTERS)
    try:
        document = json.loads(source) if isinstance(source, str) else source
        text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise invalid(field, f" is not valid JSON: {error}") from None
    _check_size(field, len(text), MAX_CHARACTERS)
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list | tuple)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    if level:
        raise too_deep
    return check_text(field, text)


def _check_size(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise invalid(field, f" has {size:,} characters; the limit is {limit:,}")
