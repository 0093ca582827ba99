"""A conversation in no protocol's form, and its rendering as a prompt."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

from ..engine.errors import first_line
from ..engine.tokenizer import Tokenizer
from ..sampling.errors import InvalidRequestError
from ..sampling.grammar.spec import THINK_END, THINK_START, Thinking
from .parsing import Expectation
from .tools import HERMES, CallFormat, Tool, ToolUse, choose_format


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


def effort_variables(effort: str | None) -> dict[str, Any]:
    """How hard a model should think, under the names that templates read."""
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )


def join_assistant_turns(messages: Sequence[Message]) -> list[Message]:
    """Protocols that give reasoning, text and calls apart mean them as one turn."""
    joined: list[Message] = []
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        parts = list(group)
        if is_assistant:
            text, reasoning = ("".join(getattr(p, k) for p in parts) for k in ("text", "reasoning"))
            calls = tuple(call for part in parts for call in part.calls)
            parts = [Message("assistant", text, reasoning=reasoning, calls=calls)]
        joined += parts
    return joined


class Renderer:
    """What a template can show is found by trying it, and what it cannot is shown another way."""

    def __init__(
        self, tokenizer: Tokenizer | None, tool_call_parser: str, reasoning_parser: str
    ) -> None:
        self._tokenizer = tokenizer
        self.template = str(tokenizer and tokenizer.backend.chat_template)
        user, assistant = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        system, tool = {"role": "system", "content": _PROBE}, Tool(_PROBE, "a", None, False)
        self._shows_tools = self._shows_probe([user], tools=[tool.for_template()])
        self._shows_first_system = self._shows_probe([system, user])
        self._shows_later_system = self._shows_probe([user, assistant, system, user])
        self._knows_developer = any(q in self.template for q in ('"developer"', "'developer'"))
        self._format = choose_format(tool_call_parser, self.template)
        self._reasons = THINK_END in self.template or THINK_START in self.template
        if reasoning_parser != "auto":
            self._reasons = reasoning_parser != "none"

    def render(self, conversation: Conversation) -> tuple[str, Expectation]:
        """The prompt, with any BOS that the template writes, and what its reply may hold."""
        tokenizer = self._tokenizer
        if tokenizer is None or not tokenizer.has_chat_template:
            message = "messages need a chat template; serve this model with --chat-template"
            raise InvalidRequestError("messages", message)
        # These are no template variables: they would steer transformers, or swap the template.
        reserved = {
            "messages",
            *inspect.signature(tokenizer.backend.apply_chat_template).parameters,
        }
        if clash := sorted(reserved & conversation.template_variables.keys()):
            message = f"chat_template_kwargs may not set {clash[0]}"
            raise InvalidRequestError("chat_template_kwargs", message)
        use = conversation.tools
        form = self._call_format(use)
        tools = [tool.for_template() for tool in use.tools] if use.active else []
        try:
            prompt = tokenizer.render(
                self._for_template(conversation.messages, tools),
                add_generation_prompt=conversation.open_new_turn,
                continue_final_message=conversation.continue_last_turn,
                tools=tools if tools and self._shows_tools else None,
                **conversation.template_variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused these messages: {first_line(error)}"
            raise InvalidRequestError("messages", message) from None
        names = frozenset(tool.name for tool in use.tools)
        return prompt, Expectation(self._thinking(prompt), form, names, use.enforced)

    def unread_effort(self, field: str, effort: str | None) -> list[str]:
        """The field, if its level means nothing here. Agents always send one, so it is no error."""
        unread = effort not in (None, "none") and "reasoning_effort" not in self.template
        return [field] if unread else []

    def settle_tools(self, use: ToolUse) -> ToolUse:
        """A model with no call format of its own does not know when to stop: it gets one call."""
        return replace(use, parallel=False) if use.mode == "required" and not self._format else use

    def _call_format(self, use: ToolUse) -> CallFormat | None:
        if not use.active:
            return None
        if use.mode == "auto" and not (self._shows_tools and self._format):
            remedy = (
                "its way of writing calls is unknown; serve it with --tool-call-parser"
                if self._shows_tools
                else "its chat template cannot show tools; serve it with a --chat-template that can"
            )
            message = f"tool_choice auto does not work on this model: {remedy}, or require a tool"
            raise InvalidRequestError("tool_choice", message)
        return self._format or HERMES

    def _thinking(self, prompt: str) -> Thinking:
        ending = prompt[-100:].rstrip()
        if not self._reasons or ending.endswith(THINK_END):
            return "no"
        return "open" if ending.endswith(THINK_START) else "optional"

    def _for_template(self, messages: Sequence[Message], tools: list[Any]) -> list[dict[str, Any]]:
        if not self._knows_developer:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        if not self._shows_tools:
            messages = _tools_as_text(messages, tools, self._format or HERMES)
        shown, unshown = [], []
        for index, message in enumerate(messages):
            showable = self._shows_later_system if index else self._shows_first_system
            if message.role == "system" and not showable:
                unshown.append(message.text)
            elif message.role == "user" and unshown:
                shown.append(replace(message, text="\n\n".join([*unshown, message.text])))
                unshown = []
            else:
                shown.append(message)
        shown += [Message("user", "\n\n".join(unshown))] if unshown else []
        return [self._as_dict(message) for message in shown]

    def _as_dict(self, message: Message) -> dict[str, Any]:
        calls = [
            {
                "id": self._call_id(id),
                "type": "function",
                "function": {"name": name, "arguments": _parsed(text)},
            }
            for id, name, text in message.calls
        ]
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
        }
        optional["tool_call_id"] = message.call_id and self._call_id(message.call_id)
        return {"role": message.role, "content": message.text} | {
            k: v for k, v in optional.items() if v
        }

    def _call_id(self, given: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if "[TOOL_CALLS]" not in self.template:
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _shows_probe(self, messages: list[dict[str, str]], **variables: Any) -> bool:
        try:
            return self._tokenizer is not None and _PROBE in self._tokenizer.render(
                messages, **variables
            )
        except Exception:
            return False


_PROBE = "tokenloom_probe"


def _parsed(arguments: str) -> Any:
    """Templates expect an object. Arguments that were cut off stay as they are."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def _tools_as_text(
    messages: Sequence[Message], tools: list[Any], form: CallFormat
) -> list[Message]:
    """For a template that knows nothing of tools."""
    plain: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            text = f"<tool_response>\n{message.text}\n</tool_response>"
            if previous and previous.role == "tool":
                text = f"{plain.pop().text}\n{text}"
            message = Message("user", text)
        elif message.calls:
            calls = [
                (c.name, json.dumps(_parsed(c.arguments), ensure_ascii=False))
                for c in message.calls
            ]
            message = replace(message, text=message.text + form.write(calls), calls=())
        plain.append(message)
    if tools:
        listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        before = [plain.pop(0).text] if plain and plain[0].role == "system" else []
        plain.insert(
            0, Message("system", "\n".join([*before, "You can call these tools:", *listed]))
        )
    return plain
