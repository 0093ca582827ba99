"""Finds out whether a template shows every text of a conversation.

The conversation is rendered a second time, with a unique mark at both ends of each text. A search
for the texts themselves would not do: one may be escaped, or be a word of the template's own.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import count, groupby

from ...tokenizer.control_tokens import nonce
from ..conversation import Call, Message, parse_arguments
from ..reasoning import ThinkTags, split_thought
from .repairs import Draft


class Tracer:
    """It serves one request."""

    def __init__(self, tags: ThinkTags) -> None:
        self._tags, self._numbers = tags, count()
        self._mark_prefix, self._placeholder_prefix = nonce(), nonce()
        self._any_mark = re.compile(self._mark_prefix + r"\d{7}")
        self._hidden: list[str] = []

    def marked(self, draft: Draft) -> Draft:
        """Reasoning gets no mark, since templates drop that of earlier turns on purpose.

        A tool is marked by its name alone, since how it is described is the template's choice.
        """
        messages = [
            replace(
                message,
                text=self._edit_answer(message, lambda text: self._mark() + text + self._mark()),
                calls=tuple(map(self._marked_call, message.calls)),
            )
            for message in draft.messages
        ]
        tools = [replace(tool, name=tool.name + self._mark()) for tool in draft.tools]
        return replace(draft, messages=messages, tools=tools)

    def hidden(self, draft: Draft) -> Draft:
        """Swaps each text for a placeholder, which `revealed` swaps back."""
        messages = [replace(m, text=self._edit_answer(m, self._hide)) for m in draft.messages]
        if draft.has_prefill:  # the model goes on from its own reasoning, so that is kept too
            messages[-1] = replace(messages[-1], text=_edit(draft.messages[-1].text, self._hide))
        return replace(draft, messages=messages)

    def revealed(self, prompt: str) -> str:
        pattern = self._placeholder_prefix + r"(\d{7})"
        return re.sub(pattern, lambda found: self._hidden[int(found[1])], prompt)

    def shows_in_order(self, marked: Draft, prompt: str) -> bool:
        """Whether the prompt that was made of `marked` has all its marks, turn after turn.

        The template may put the tools and the opening system text anywhere, and may order the parts
        of a turn, and a run of results, as it likes.
        """
        places: dict[str, list[int]] = defaultdict(list)
        for found in self._any_mark.finditer(prompt):
            places[found[0]].append(found.start())
        groups = [
            [mark for _, message in run for mark in self._marks_of(message)]
            for _, run in groupby(
                enumerate(marked.messages), lambda each: -1 if each[1].role == "tool" else each[0]
            )
        ]
        anywhere = self._marks_in(*(tool.name for tool in marked.tools))
        if marked.messages[0].role in ("system", "developer"):
            anywhere += groups.pop(0)
        reached = -1
        for group in filter(None, groups):
            found_at = [next((at for at in places[m] if at > reached), None) for m in group]
            if None in found_at:
                return False
            reached = max(at or 0 for at in found_at)
        return all(places[mark] for mark in anywhere)

    def kept_unmarked(self, draft: Draft, prompt: str, marked_prompt: str) -> bool:
        """Whether the real prompt, too, has every text. Marks can sway a test of how one starts."""
        missing, reached = len(self._any_mark.sub("", marked_prompt)) - len(prompt), 0
        for message in draft.messages if missing > 0 else ():
            text = self._answer(message)[1].strip()
            if 0 < len(text) <= missing:
                spellings = text, json.dumps(text, ensure_ascii=False)[1:-1]
                found_at = (
                    prompt.find(each, start) for each in spellings for start in (reached, 0)
                )
                if (reached := next((at for at in found_at if at >= 0), -1)) < 0:
                    return False
        return True

    def _mark(self) -> str:
        return f"{self._mark_prefix}{next(self._numbers):07}"

    def _hide(self, text: str) -> str:
        self._hidden.append(text)
        return f"{self._placeholder_prefix}{len(self._hidden) - 1:07}"

    def _marked_call(self, call: Call) -> Call:
        arguments = parse_arguments(call.arguments)
        if isinstance(arguments, dict):
            marked = {key + self._mark(): value for key, value in arguments.items()}
            text = json.dumps(marked, ensure_ascii=False)
        else:
            text = call.arguments + self._mark()
        return Call(call.id, call.name + self._mark(), text)

    def _marks_of(self, message: Message) -> list[str]:
        calls = (text for call in message.calls for text in (call.name, call.arguments))
        return self._marks_in(message.text, *calls)

    def _marks_in(self, *texts: str) -> list[str]:
        return [mark for text in texts for mark in self._any_mark.findall(text)]

    def _answer(self, message: Message) -> tuple[str, str]:
        if message.role == "assistant" and not message.reasoning:
            return split_thought(message.text, self._tags)
        return "", message.text

    def _edit_answer(self, message: Message, edit: Callable[[str], str]) -> str:
        thought, answer = self._answer(message)
        return thought + _edit(answer, edit)


def _edit(text: str, edit: Callable[[str], str]) -> str:
    """Edits a text inside its outer whitespace, so that a template can still trim that."""
    if not (inner := text.strip()):
        return text
    start = len(text) - len(text.lstrip())
    return text[:start] + edit(inner) + text[start + len(inner) :]
