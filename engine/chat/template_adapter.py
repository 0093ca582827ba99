"""Reshapes a conversation so that a chat template shows all of it.

What a template can show is found at start-up, by rendering conversations that hold a probe word.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from .conversation import Call, Message
from .formats.base import CallFormat
from .tools import Tool

PROBE = "tokenloom_probe"
ShowsProbe = Callable[[list[Message], list[Tool]], bool]


def parse_arguments(arguments: str) -> Any:
    """Templates expect an object. Arguments that were cut off stay as they are."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


class TemplateAdapter:
    def __init__(self, shows: ShowsProbe, *, knows_developer: bool) -> None:
        user, assistant, system = (
            Message("user", "a"),
            Message("assistant", "b"),
            Message("system", PROBE),
        )
        call, tools = Call("a", "f", "{}"), [Tool("f", "a", None, False)]
        one, two = (
            Message("assistant", calls=calls)
            for calls in ((call,), (call, call._replace(name=PROBE)))
        )
        result = Message("tool", "c", call_id="a")
        self._knows_developer = knows_developer
        self.shows_tools = shows([user], [Tool(PROBE, "a", None, False)])
        self._shows_first_system = shows([system, user], [])
        self._shows_later_system = shows([user, assistant, system, user], [])
        self._shows_system_before_result = shows([system, user, one, result], tools)
        self._shows_parallel_calls = shows([user, two, result, result], tools)
        self._takes_two_users = shows([user, Message("user", PROBE)], [])

    def fit(
        self, messages: Sequence[Message], tools: list[Tool], form: CallFormat
    ) -> list[Message]:
        fitted = [
            replace(m, role="system") if m.role == "developer" and not self._knows_developer else m
            for m in messages
        ]
        # Templates write tools into the first system turn or the turn after it.
        if tools and (leading := [*takewhile(lambda m: m.role == "system", fitted)]):
            fitted[: len(leading)] = [_joined(leading)]
        if not self.shows_tools:
            fitted = _tools_as_text(fitted, tools, form)
        elif not self._shows_parallel_calls:
            fitted = _one_call_a_turn(fitted)
        fitted = self._fold_system_turns(fitted)
        return fitted if self._takes_two_users else _alternating(fitted)

    def _fold_system_turns(self, messages: list[Message]) -> list[Message]:
        """Moves each system turn that the template would not show into the next user turn."""
        ends_with_result = bool(messages) and messages[-1].role == "tool"
        shows_first = (
            self._shows_system_before_result if ends_with_result else self._shows_first_system
        )
        shown, unshown = [], []
        for index, message in enumerate(messages):
            if message.role == "system" and not (
                self._shows_later_system if index else shows_first
            ):
                unshown.append(message.text)
            elif message.role == "user" and unshown:
                shown.append(replace(message, text="\n\n".join([*unshown, message.text])))
                unshown = []
            else:
                shown.append(message)
        return shown + ([Message("user", "\n\n".join(unshown))] if unshown else [])


def _joined(run: list[Message]) -> Message:
    return replace(run[0], text="\n\n".join(message.text for message in run))


def _join_runs(messages: list[Message], role: str, after: tuple[str, ...]) -> list[Message]:
    """Joins each message of `role` to the one before, if that one's role is in `after`.

    A run is joined at once, since joining pair by pair would take quadratic time.
    """
    runs: list[list[Message]] = []
    for message in messages:
        if message.role == role and runs and runs[-1][0].role in after:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [*map(_joined, runs)]


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins each user message to a user or tool message just before it."""
    return _join_runs(messages, "user", after=("user", "tool"))


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Splits parallel calls, moving each later one to a turn just before its result."""
    split: list[Message] = []
    later: dict[str | None, Call] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in later:
            split.append(Message("assistant", calls=(later.pop(message.call_id),)))
        later |= {call.id: call for call in message.calls[1:]}
        split.append(replace(message, calls=message.calls[:1]))
    return split


def _tools_as_text(messages: list[Message], tools: list[Tool], form: CallFormat) -> list[Message]:
    """Writes tools, calls and results as plain text, for a template that knows none of them."""
    plain: list[Message] = []
    labelled = [
        replace(m, text=f"The tool returned: {m.text}") if m.role == "tool" else m for m in messages
    ]
    for message in _join_runs(labelled, "tool", after=("tool",)):
        if message.role == "tool":
            message = Message("user", message.text)
        elif message.calls:
            calls = [
                (name, json.dumps(parse_arguments(text), ensure_ascii=False))
                for _, name, text in message.calls
            ]
            message = replace(message, text=message.text + form.write(calls), calls=())
        plain.append(message)
    if tools:
        listed = (json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
        before = [plain.pop(0).text] if plain and plain[0].role == "system" else []
        plain.insert(
            0, Message("system", "\n".join([*before, "You can call these tools:", *listed]))
        )
    return plain
