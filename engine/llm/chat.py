"""Reads messages and tools as OpenAI and transformers spell them, and writes a reply likewise."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, get_args, get_type_hints

from ...sampling.checks import check_list, check_text
from ...sampling.errors import invalid, refuse
from ..chat.conversation import Call, Conversation, Message, json_text, make_call
from ..chat.parser import ReplyFormat
from ..chat.tools import Tool, ToolUse
from ..chat.turn import Turn
from ..errors import first_line, nearest
from ..events import Event

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Conversations = Messages | Sequence[Messages]
_ROLES = get_args(get_type_hints(Message)["role"])


class ChatOptions(TypedDict, total=False):
    """Each means what it does in a request to /v1/chat/completions."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


def list_conversations(conversations: Any) -> list[Any]:
    entries = check_list("conversations", conversations)
    return [entries] if entries and isinstance(entries[0], Mapping) else list(entries)


def conversation_reader(options: ChatOptions) -> Callable[[Any], Conversation]:
    """Checks the options once, for any number of conversations."""
    for name in options.keys() - (known := ChatOptions.__annotations__).keys():
        raise TypeError(f"chat has no keyword {name!r}; {nearest(name, known)}")
    tools = _read_tool_use(options)
    variables = _of_type("chat_template_kwargs", options.get("chat_template_kwargs") or {}, Mapping)
    goes_on, opens = (
        bool(options.get("continue_final_message")),
        options.get("add_generation_prompt"),
    )
    if goes_on and opens:
        raise invalid("continue_final_message", " and add_generation_prompt cannot both be true")

    def read(messages: Any) -> Conversation:
        if not (entries := check_list("messages", messages)):
            raise invalid("messages", " is empty")
        return Conversation(
            [_read_message(f"messages[{index}]", each) for index, each in enumerate(entries)],
            tools,
            dict(variables),
            open_new_turn=not goes_on and opens is not False,
            continue_last_turn=goes_on,
        )

    return read


def write_message(events: Sequence[Event], expected: ReplyFormat) -> dict[str, Any]:
    turn = Turn(expected, stream=False)
    for event in events:
        turn.add(event)
    message: dict[str, Any] = {"role": "assistant", "content": turn.joined("text")}
    if reasoning := turn.joined("reasoning"):
        message["reasoning_content"] = reasoning
    if calls := turn.of_kind("call"):
        message["tool_calls"] = [
            {
                "id": f"call_{call.id}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.text},
            }
            for call in calls
        ]
    return message


def _read_message(path: str, message: Any) -> Message:
    message = _of_type(path, message, Mapping)
    if (role := message.get("role")) not in _ROLES:
        raise refuse(f"{path}.role", f"one of {', '.join(_ROLES)}", role)
    calls = check_list(f"{path}.tool_calls", message.get("tool_calls") or ())
    if calls and role != "assistant":
        raise invalid(f"{path}.role", " must be assistant in a message that holds calls")
    if role != "assistant" and "content" not in message:
        raise invalid(f"{path}.content", " is required")
    thoughts = (_text(path, message, key) for key in ("reasoning_content", "reasoning", "thinking"))
    call_id = message.get("tool_call_id")
    return Message(
        role,
        _read_content(f"{path}.content", message.get("content"), role),
        _text(path, message, "name"),
        next(filter(None, thoughts), ""),
        tuple(_read_call(f"{path}.tool_calls[{index}]", each) for index, each in enumerate(calls)),
        None if call_id in (None, "") else str(call_id),
    )


def _read_content(path: str, content: Any, role: str) -> str:
    if isinstance(content, str | None):
        return check_text(path, content or "")
    parts = content if isinstance(content, list | tuple) else [None]
    if all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        return "\n".join(
            check_text(f"{path}.text", part.get("text")) for part in parts if part is not None
        )
    if role != "tool":
        raise refuse(path, "text, or a list of text parts", content)
    return _as_json(path, lambda: json_text(content))


def _read_call(path: str, call: Any) -> Call:
    function, name = _read_function(path, call)
    return _as_json(path, lambda: make_call(call.get("id"), name, function.get("arguments"), path))


def _read_tool_use(options: ChatOptions) -> ToolUse:
    declared = enumerate(check_list("tools", options.get("tools") or ()))
    tools = tuple(_read_tool(f"tools[{index}]", tool) for index, tool in declared)
    choice: Any = options.get("tool_choice") or "auto"
    parallel = options.get("parallel_tool_calls") is not False
    if isinstance(choice, Mapping):
        return ToolUse(tools, "required", _read_function("tool_choice", choice)[1], parallel)
    if choice not in ("none", "auto", "required"):
        raise refuse("tool_choice", "none, auto, required or a function", choice)
    return ToolUse(tools, choice, parallel=parallel)


def _read_tool(path: str, tool: Any) -> Tool:
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:  # transformers has its own types for a docstring and a hint
            raise invalid(path, f" has no schema: {first_line(error)}") from None
    function, name = _read_function(path, tool)
    if (schema := function.get("parameters")) is not None:
        _as_json(f"{path}.parameters", lambda: json_text(_of_type(path, schema, dict)))
    return Tool(name, _text(path, function, "description"), schema, bool(function.get("strict")))


def _read_function(path: str, entry: Any) -> tuple[Mapping[str, Any], str]:
    """Returns a function and its name. It stands under "function", or is the entry itself."""
    function = _of_type(path, _of_type(path, entry, Mapping).get("function", entry), Mapping)
    return function, check_text(f"{path}.name", function.get("name"))


def _text(path: str, entry: Mapping[str, Any], key: str) -> str | None:
    return None if entry.get(key) is None else check_text(f"{path}.{key}", entry[key])


def _of_type(path: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise refuse(path, "a dict", value)
    return value


def _as_json(path: str, write: Callable[[], T]) -> T:
    try:
        return write()
    except TypeError as error:
        raise invalid(path, f" is not JSON: {error}") from None
