"""A conversation in no protocol's form."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .tools import ToolUse


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    text: str = ""
    name: str | None = None
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's message answers


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: ToolUse = field(default_factory=ToolUse)
    template_variables: dict[str, Any] = field(default_factory=dict)
    open_new_turn: bool = True
    continue_last_turn: bool = False
    allow_special_tokens: bool | None = None  # in user and tool text; `None` is the server's choice
    drop_oldest_turns: bool = False  # if the context cannot hold them all
    effort: str | None = None  # of reasoning; `template_variables` outrank it


def make_call(id: str | int | None, name: str, arguments: Any, path: str) -> Call:
    """An id that is missing follows from the call's place, so the prompt's prefix stays cached."""
    id = "_".join(["call", *re.findall(r"\d+", path)]) if id in (None, "") else str(id)
    return Call(id, name, "{}" if arguments in (None, "") else json_text(arguments))


def json_text(value: Any) -> str:
    """Reads a field that should hold JSON as text, where some clients send the value itself."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_arguments(arguments: str) -> dict[str, Any] | str:
    """Templates expect an object. Other arguments, such as those that were cut off, stay text."""
    try:
        parsed = json.loads(arguments.strip() or "null")
    except (ValueError, RecursionError):
        return arguments
    return {} if parsed is None else parsed if isinstance(parsed, dict) else arguments


def argument_members(arguments: str) -> dict[str, Any]:
    """For a format that can spell only an object. Other arguments become its one member."""
    parsed = parse_arguments(arguments)
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def join_assistant_turns(messages: Sequence[Message]) -> list[Message]:
    """Joins consecutive assistant messages, which some protocols send for the parts of one turn."""
    joined: list[Message] = []
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        parts = list(group)
        if is_assistant:
            text = "\n".join(part.text for part in parts if part.text)
            reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
            calls = tuple(call for part in parts for call in part.calls)
            parts = [Message("assistant", text, reasoning=reasoning, calls=calls)]
        joined += parts
    return joined
