"""Renders a conversation as a prompt, and says what its reply may hold."""

import inspect
import json
from dataclasses import replace
from typing import Any, NamedTuple

from ...sampling.constraints import (
    THINK_END,
    THINK_START,
    ReplyStructure,
    Thinking,
    check_structured_outputs,
)
from ...sampling.errors import invalid
from ..errors import first_line
from ..tokenizer.tokenizer import Tokenizer
from .conversation import Conversation, Message
from .formats import FALLBACK, choose_format
from .formats.base import CallFormat
from .limits import check_conversation_size
from .parser import ReplyFormat
from .template_adapter import PROBE, TemplateAdapter, parse_arguments
from .tools import Tool, ToolUse


class ChatPrompt(NamedTuple):
    text: str
    expected: ReplyFormat  # for the reply's parser
    structure: ReplyStructure  # for the reply's grammar
    tool_constraint: dict[str, Any] | None  # if set, it replaces the request's structured_outputs


class Renderer:
    def __init__(
        self, tokenizer: Tokenizer | None, tool_call_parser: str, reasoning_parser: str
    ) -> None:
        self._tokenizer = tokenizer
        self.template = str(tokenizer and tokenizer.backend.chat_template)
        # As template variables, these names would steer transformers or swap the template.
        self._reserved = {"messages"}
        if tokenizer is not None:
            self._reserved |= {*inspect.signature(tokenizer.backend.apply_chat_template).parameters}
        self._template_format = choose_format("auto", self.template)
        knows_developer = any(q in self.template for q in ('"developer"', "'developer'"))
        self._adapter = TemplateAdapter(self._shows_probe, knows_developer=knows_developer)
        self._format = choose_format(tool_call_parser, self.template)
        self._reasons = THINK_END in self.template or THINK_START in self.template
        if reasoning_parser != "auto":
            self._reasons = reasoning_parser != "none"

    def render(self, conversation: Conversation) -> tuple[str, ReplyFormat]:
        """Returns the prompt, with any BOS that the template writes, and the reply's format."""
        tokenizer = self._tokenizer
        if tokenizer is None or not tokenizer.has_chat_template:
            reason = ": this model has no chat template; serve it with --chat-template"
            raise invalid("messages", reason)
        if clash := sorted(self._reserved & conversation.template_variables.keys()):
            reason = f" may not set {clash[0]}"
            raise invalid("chat_template_kwargs", reason)
        check_conversation_size(conversation)
        use = conversation.tools
        form = self._call_format(use)
        tools = list(use.tools) if use.active else []
        try:
            prompt = self._apply(
                tokenizer,
                self._adapter.fit(conversation.messages, tools, self._format or FALLBACK),
                tools if self._adapter.shows_tools else [],
                add_generation_prompt=conversation.open_new_turn,
                continue_final_message=conversation.continue_last_turn,
                **conversation.template_variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = f": refused by the chat template: {first_line(error)}"
            raise invalid("messages", reason) from None
        names = frozenset(tool.name for tool in use.callable)
        return prompt, ReplyFormat(self._thinking(conversation, prompt), form, names, use.enforced)

    def prepare(self, conversation: Conversation, structured_outputs: Any) -> ChatPrompt:
        """Renders a conversation, and fits its tools and the request's own constraint together.

        That constraint is for the reply's text. So calls may stand beside it under `auto`, and
        replace it when they are required.
        """
        text, expected = self.render(conversation)
        structure, tool_constraint = ReplyStructure(expected.thinking), None
        if (form := expected.calls) is not None:
            use = self._limit_calls(conversation.tools)
            own = check_structured_outputs("structured_outputs", structured_outputs or {})
            if own and use.mode == "auto":
                calls = json.dumps(form.calls_grammar(use))
                structure = ReplyStructure(expected.thinking, calls, form.prefix)
            elif use.enforced:
                tool_constraint = {"structural_tag": {"format": form.reply_grammar(use)}}
        return ChatPrompt(text, expected, structure, tool_constraint)

    def ignored_effort_field(self, field: str, effort: str | None) -> list[str]:
        """Returns `[field]` if the template cannot act on this reasoning effort.

        Agents always send one, so it is reported as ignored and not refused.
        """
        if effort == "none":
            return [field] * (self._reasons and "enable_thinking" not in self.template)
        return [field] * (effort is not None and "reasoning_effort" not in self.template)

    def _limit_calls(self, use: ToolUse) -> ToolUse:
        """A model with no call format of its own would never stop calling, so it gets one call."""
        return replace(use, parallel=False) if use.mode == "required" and not self._format else use

    def _call_format(self, use: ToolUse) -> CallFormat | None:
        if not use.active:
            return None
        if use.mode == "auto" and not (self._adapter.shows_tools and self._format):
            remedy = (
                "its way of writing calls is unknown; serve it with --tool-call-parser"
                if self._adapter.shows_tools
                else "its chat template cannot show tools; serve it with a --chat-template that can"
            )
            reason = f" auto does not work on this model: {remedy}, or require a tool"
            raise invalid("tool_choice", reason)
        return self._format or FALLBACK

    def _thinking(self, conversation: Conversation, prompt: str) -> Thinking:
        ending = prompt[-100:].rstrip()
        if not self._reasons or ending.endswith(THINK_END):
            return "no"
        if conversation.continue_last_turn:
            text = conversation.messages[-1].text
            return "open" if text.rfind(THINK_START) > text.rfind(THINK_END) else "no"
        return "open" if ending.endswith(THINK_START) else "optional"

    def _as_dict(self, message: Message) -> dict[str, Any]:
        calls = [
            {
                "id": self._call_id(id),
                "type": "function",
                "function": {"name": name, "arguments": parse_arguments(text)},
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
        return self._template_format.history_call_id(given) if self._template_format else given

    def _apply(
        self, tokenizer: Tokenizer, messages: list[Message], tools: list[Tool], **variables: Any
    ) -> str:
        shown = [tool.for_template() for tool in tools] or None
        return tokenizer.render([*map(self._as_dict, messages)], tools=shown, **variables)

    def _shows_probe(self, messages: list[Message], tools: list[Tool]) -> bool:
        try:
            return self._tokenizer is not None and PROBE in self._apply(
                self._tokenizer, messages, tools
            )
        except Exception:
            return False
