"""A model's chat template, and the search for the least repair that lets it show a conversation."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ....sampling.errors import invalid
from ...errors import first_line
from ...tokenizer.tokenizer import Tokenizer
from ..conversation import Call, Message
from ..formats import GENERIC, choose_format
from ..formats.base import CallFormat
from ..formats.harmony import Harmony
from ..parser import ReplyFormat, ReplyParser
from ..reasoning import THINK, choose_reasoning
from ..tools import Tool
from .dialect import REASONING_KEYS, TOOL_PLACES, Dialect
from .repairs import REPAIRS, Draft, Repair, Variants
from .tracing import Tracer

_PROBE = "tokenloom_probe"
_USER, _TOOL = Message("user", "a"), Tool("f", "a", None, False)
_CALLING = Message("assistant", calls=(Call("a", "f", json.dumps({"a": _PROBE})),))
_RESULT = Message("tool", "b", call_id="a")
# A template that expects a string may print a list of parts whole.
_PRINTED_PART = re.compile(r"""type['"]: ['"](text|thinking)""")
_LOSES_TEXT = "the chat template would lose some of their text; pass another with --chat-template"


class ChatTemplate:
    """Probes at start-up find its dialect and its call format. Each request is checked itself."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.backend.chat_template)
        # As template variables, these names would steer transformers or swap the template.
        steering = inspect.signature(tokenizer.backend.apply_chat_template).parameters
        self.reserved_variables = {"messages", *steering}
        self.knows_developer = any(role in self.source for role in ('"developer"', "'developer'"))
        self._think_tags = (choose_reasoning("auto", self.source) or THINK).tags
        suggested = choose_format("auto", self.source)
        self._dialect = self._find_dialect(suggested)
        self.shows_tools = _PROBE in self._probe([_USER], [replace(_TOOL, name=_PROBE)])
        self.shows_calls = _PROBE in self._probe([_USER, _CALLING, _RESULT], [_TOOL])
        self.call_format = suggested if suggested and self._writes_calls_in(suggested) else None
        self.thinking_switch = self._find_thinking_switch()
        self.lead = self._find_lead()
        speaking = Message("assistant", "b", reasoning=_PROBE.upper())
        self._reasoning_needs_calls = speaking.reasoning not in self._probe(
            [_USER, speaking, _CALLING, _RESULT], [_TOOL]
        )

    def render(self, draft: Draft, given: Sequence[Repair], variables: dict[str, Any]) -> str:
        """Returns a prompt that holds every text. The `given` repairs are always made."""
        tracer = Tracer(self._think_tags)
        draft = replace(draft, reasoning_needs_calls=self._reasoning_needs_calls)
        real, marked = Variants(draft), Variants(tracer.marked(draft))
        prompts: dict[int, str | None] = {}  # by the identity of the marked draft
        faults: list[str] = []

        def attempt(repairs: list[Repair]) -> str | None:
            repairs = [*given, *repairs]
            if (key := id(traced := marked.repaired(repairs))) not in prompts:
                try:
                    prompts[key] = self._checked(real.repaired(repairs), traced, tracer, variables)
                except Exception as error:  # a template is a program, and may raise anything
                    prompts[key] = None
                    faults.append(self._tokenizer.control_tokens.unescape(first_line(error)))
            return prompts[key]

        for count in range(len(REPAIRS) + 1):
            if (prompt := attempt(chosen := list(REPAIRS[:count]))) is not None:
                break
        else:
            reason = f"refused by the chat template: {faults[-1]}" if faults else _LOSES_TEXT
            raise invalid("messages", f": {reason}")
        # Those that came before the deciding one may be needless. Dropping one can free another.
        while True:
            before = len(chosen)
            for repair in reversed(chosen):
                fewer = [other for other in chosen if other is not repair]
                if (simpler := attempt(fewer)) is not None:
                    chosen, prompt = fewer, simpler
            if len(chosen) == before:
                return prompt

    def accepts(self, variables: dict[str, Any]) -> bool:
        return bool(self._probe([_USER], [], **variables)) or not self._probe([_USER], [])

    def _checked(
        self, draft: Draft, marked: Draft, tracer: Tracer, variables: dict[str, Any]
    ) -> str | None:
        def run(each: Draft) -> str:
            messages = (tracer.hidden(each) if each.opaque else each).messages
            prompt = self._apply(self._dialect, messages, each.tools, **variables)
            return tracer.revealed(prompt) if each.opaque else prompt

        if draft.opaque:
            # A template's own refusal of what a text says must stand. The ValueError is
            # transformers' report that the template has cut a prefill.
            with suppress(ValueError):
                run(replace(draft, opaque=False))
        if not tracer.shows_in_order(marked, marked_prompt := run(marked)):
            return None
        prompt = run(draft)
        return prompt if tracer.kept_unmarked(draft, prompt, marked_prompt) else None

    def _apply(
        self, dialect: Dialect, messages: list[Message], tools: list[Tool], **variables: Any
    ) -> str:
        turns, shown = dialect.spell(messages, tools)
        return dialect.form.adapt_prompt(self._tokenizer.render(turns, **variables | shown))

    def _probe(
        self,
        messages: list[Message],
        tools: list[Tool],
        dialect: Dialect | None = None,
        **variables: Any,
    ) -> str:
        try:
            return self._apply(dialect or self._dialect, messages, tools, **variables)
        except Exception:
            return ""

    def _find_dialect(self, form: CallFormat | None) -> Dialect:
        def first(
            changes: list[dict[str, Any]], *conversations: list[Message], tool: Tool = _TOOL
        ) -> Dialect:
            for candidate in (replace(dialect, **change) for change in changes):
                prompts = (self._probe(each, [tool], candidate) for each in conversations)
                if any(_PROBE in prompt and not _PRINTED_PART.search(prompt) for prompt in prompts):
                    return candidate
            return dialect

        dialect = Dialect(form or GENERIC)
        dialect = first([{}, {"content_parts": True}], [Message("user", _PROBE)])
        dialect = replace(dialect, needs_tools=not self._probe([_USER], [], dialect))
        text, null = {"text_arguments": True}, {"null_content": True}
        spellings: list[dict[str, Any]] = [{}, text, null, text | null]
        if form:
            places = [{"tool_place": place} for place in TOOL_PLACES]
            dialect = first(places, [_USER], tool=replace(_TOOL, name=_PROBE))
            spellings.append({"calls_in_content": True})
        dialect = first(spellings, [_USER, _CALLING, _RESULT])
        if dialect.calls_in_content:
            roles = [{"result_role": dialect.form.result_role}]
            dialect = first(roles, [_USER, _CALLING, replace(_RESULT, text=_PROBE)])
        thinking = Message("assistant", "b", reasoning=_PROBE)
        calling = replace(thinking, text="", calls=(Call("a", "f", "{}"),))
        keys = [{"reasoning_key": key} for key in REASONING_KEYS]
        return first(keys, [_USER, thinking], [_USER, calling, _RESULT])

    def _find_thinking_switch(self) -> str | None:
        """The variable that turns reasoning on and off. DeepSeek and Granite call it `thinking`."""
        if "enable_thinking" in self.source:
            return "enable_thinking"
        on, off = (
            self._probe([_USER], [], add_generation_prompt=True, thinking=value)
            for value in (True, False)
        )
        return "thinking" if on != off else None

    def _find_lead(self) -> str:
        """GLM's templates start an assistant's turn with a newline, which the model must write."""
        opened = self._probe([_USER], [], add_generation_prompt=True)
        answered = self._probe([_USER, Message("assistant", "b")], [])
        is_open = opened != self._probe([_USER], []) and not opened.endswith("\n")
        return "\n" * (is_open and answered.startswith(opened + "\n"))

    def _writes_calls_in(self, form: CallFormat) -> bool:
        """Whether the format reads back a call as the template writes it. Many share their tags."""
        if not self.shows_calls:
            return True
        calling = self._probe([_USER, _CALLING, _RESULT], [_TOOL])
        speaking = self._probe([_USER, Message("assistant", "0")], [_TOOL])
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(calling, speaking, strict=False))
        start = 0 if form.opener else len([*shared])  # with no opener, a call starts its reply
        expected = ReplyFormat(calls=form, names=frozenset("f"), channels=isinstance(form, Harmony))
        parts = ReplyParser(expected).finish(calling[start:], cut_off=False)
        return _PROBE in "".join(part.text for part in parts if part.kind == "arguments")
