"""Renders a conversation as a prompt, and says what its reply may hold."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from ...sampling.constraints import ReplyStructure, Thinking, check_structured_outputs
from ...sampling.errors import invalid
from ..tokenizer.tokenizer import Tokenizer
from .channels import FINAL_HEADERS, NEAREST_EFFORTS
from .cleaning import Cleaner
from .conversation import Conversation
from .formats import GENERIC, choose_format
from .formats.harmony import Harmony
from .limits import check_conversation_size
from .parser import ReplyFormat
from .reasoning import HARMONY, THINK, choose_reasoning
from .template import repairs
from .template.template import ChatTemplate
from .tools import ToolUse


class ChatPrompt(NamedTuple):
    text: str
    expected: ReplyFormat  # for the reply's parser
    structure: ReplyStructure  # for the reply's grammar
    tool_constraint: dict[str, Any] | None  # if set, it replaces the request's structured_outputs

    @property
    def input_options(self) -> dict[str, Any]:
        """The fields of `InputOptions` that it decides. The template writes its own BOS."""
        options = {"structure": self.structure, "keep_marker_tokens": self.expected.needs_markers}
        return options | {"add_special_tokens": False}


class Renderer:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        tool_call_parser: str,
        reasoning_parser: str,
        allow_special_tokens: bool = False,
    ) -> None:
        self._tokenizer, self._allow_special_tokens = tokenizer, allow_special_tokens
        template = ChatTemplate(tokenizer) if tokenizer and tokenizer.has_chat_template else None
        self._template, self._source = template, template.source if template else ""
        self._reasoning = choose_reasoning(reasoning_parser, self._source)
        self._generic_only = tool_call_parser == "generic"
        self._own_format = template.call_format if template else None
        if tool_call_parser != "auto":
            self._own_format = choose_format(tool_call_parser, self._source)
        self._channels = (
            HARMONY.matches(self._source)
            or self._reasoning is HARMONY
            or isinstance(self._own_format, Harmony)
        )
        if self._channels and reasoning_parser != "none":
            self._reasoning = HARMONY

    def describe(self) -> str:
        """The formats in use, for the log."""
        if self._template is None:
            return "The model has no chat template, so only raw prompts are served"
        calls = self._own_format.name if self._own_format else "generic (JSON in <tool_call> tags)"
        if not (self._own_format or self._generic_only):
            lack = "its own format is unknown" if self._template.shows_tools else "it has none"
            calls += f", since {lack}"
        reasoning = "...".join(self._reasoning.tags) if self._reasoning else "none"
        return f"Tool call format: {calls}; reasoning format: {reasoning}"

    def render(self, conversation: Conversation) -> tuple[str, ReplyFormat]:
        """Returns the prompt, with any BOS that the template writes, and the reply's format.

        Typed control tokens are escaped in it, so only this model's `Tokenizer` can read it.
        """
        if (template := self._template) is None:
            reason = ": this model has no chat template; serve it with --chat-template"
            raise invalid("messages", reason)
        if clash := sorted(template.reserved_variables & conversation.template_variables.keys()):
            raise invalid("chat_template_kwargs", f" may not set {clash[0]}")
        check_conversation_size(conversation)
        use, prefilled = conversation.tools, conversation.continue_last_turn
        variables = self._effort_variables(conversation.effort) | conversation.template_variables
        if template.thinking_switch and "enable_thinking" in variables:
            variables.setdefault(template.thinking_switch, variables["enable_thinking"])
        variables["add_generation_prompt"] = conversation.open_new_turn
        variables["continue_final_message"] = prefilled
        draft = self._draft(conversation)
        prompt = template.render(draft, self._given_repairs(template, use), variables)
        form = draft.form.after_prefill() if prefilled else draft.form
        return prompt, ReplyFormat(
            self._thinking(conversation, prompt),
            form if use.active else None,
            frozenset(tool.name for tool in use.callable),
            use.enforced,
            {tool.name: tool.schema for tool in use.callable},
            self._reasoning or THINK,
            forced=use.mode == "required",
            channels=self._channels,
            prefilled=prefilled,
            lead=template.lead if conversation.open_new_turn else "",
        )

    def prepare(self, conversation: Conversation, structured_outputs: Any) -> ChatPrompt:
        """Renders a conversation, and fits its tools and the request's own constraint together.

        That constraint is for the reply's text. So calls may stand beside it under `auto`, and
        replace it when they are required.
        """
        text, expected = self.render(conversation)
        structure, tool_constraint = ReplyStructure(expected.thinking), None
        if expected.thinking != "no":
            start, end = expected.reasoning.tags
            structure = structure._replace(think_tags=(expected.lead + start, end))
        if expected.channels and not expected.prefilled:
            structure = structure._replace(text_headers=FINAL_HEADERS)
        own = check_structured_outputs("structured_outputs", structured_outputs or {})
        if (form := expected.calls) is not None:
            use = self._limit_calls(conversation.tools)
            if own and use.mode == "auto":
                calls = json.dumps(form.calls_grammar(use))
                structure = structure._replace(calls=calls, calls_prefix=form.prefixes(use))
            elif use.enforced:
                tool_constraint = {"structural_tag": {"format": form.reply_grammar(use)}}
                if isinstance(form, Harmony):  # its grammar has the headers
                    structure = structure._replace(text_headers=())
            if form.ends_reasoning and (own or use.enforced) and not expected.channels:
                structure = structure._replace(call_heads=form.heads(expected.names))
        expected = replace(expected, constrained=bool(own))
        return ChatPrompt(text, expected, structure, tool_constraint)

    def ignored_effort_field(self, field: str, effort: str | None) -> list[str]:
        """Returns `[field]` if the template cannot act on this reasoning effort.

        Agents always send one, so it is reported as ignored and not refused.
        """
        if effort is None or self._template is None:
            return []
        given = self._effort_variables(effort).get("reasoning_effort")
        taken = "reasoning_effort" in self._source and given == effort
        if effort == "none":
            taken = taken or not self._reasoning or self._template.thinking_switch is not None
        return [] if taken else [field]

    def _effort_variables(self, effort: str | None) -> dict[str, Any]:
        """The template variables that carry a reasoning effort, less one that it would refuse."""
        if effort is None or self._template is None:
            return {}
        nearest = NEAREST_EFFORTS if self._channels else {}
        switch = {"enable_thinking": effort != "none"}
        variables = switch | {"reasoning_effort": nearest.get(effort, effort)}
        return variables if self._template.accepts(variables) else switch

    def _draft(self, conversation: Conversation) -> repairs.Draft:
        assert self._tokenizer is not None
        allow, use = conversation.allow_special_tokens, conversation.tools
        allow = self._allow_special_tokens if allow is None else allow
        cleaner = Cleaner(None if allow else self._tokenizer.control_tokens)
        try:
            messages = [*map(cleaner.message, conversation.messages)]
            tools = [*map(cleaner.tool, use.tools if use.active else ())]
        except RecursionError:
            raise invalid("messages", " or tools hold JSON that is nested too deeply") from None
        form = self._own_format or GENERIC
        return repairs.Draft(
            messages, tools, form, use.mode == "auto", conversation.continue_last_turn
        )

    def _given_repairs(self, template: ChatTemplate, use: ToolUse) -> list[repairs.Repair]:
        """Those that a check for lost text would not call for."""
        given = [] if template.knows_developer else [repairs.developer_as_system]
        if use.active:
            # Templates write tools into the first system turn or the turn after it.
            given.append(repairs.join_leading_systems)
            # Left to itself, the model must not be shown a format that nothing here can read.
            unreadable = self._own_format is None and (use.mode == "auto" or self._generic_only)
            if unreadable or not template.shows_tools:
                given.append(repairs.tools_as_text)
                # DeepSeek's templates show no tools, but do show calls and their results.
                is_own = self._own_format is not None and self._own_format is template.call_format
                given += [] if is_own and template.shows_calls else [repairs.history_as_text]
        return given

    def _limit_calls(self, use: ToolUse) -> ToolUse:
        """A model with no call format of its own would never stop calling, so it gets one call."""
        alone = use.mode == "required" and not self._own_format
        return replace(use, parallel=False) if alone else use

    def _thinking(self, conversation: Conversation, prompt: str) -> Thinking:
        ending = prompt[-100:].rstrip()
        if self._reasoning is None:
            return "no"
        start, end = self._reasoning.tags
        if self._channels:  # its end tag also ends every prompt, and a prefill is never analysis
            return "no" if conversation.continue_last_turn else "optional"
        if ending.endswith(end):
            return "no"
        if conversation.continue_last_turn:
            text = conversation.messages[-1].text
            return "open" if text.rfind(start) > text.rfind(end) else "no"
        return "open" if ending.endswith(start) else "optional"
