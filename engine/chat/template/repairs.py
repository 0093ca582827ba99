"""The ways in which a conversation is reshaped for a template that would refuse it or lose text.

Each keeps every text, and the texts' order.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import groupby, islice, takewhile

from ..conversation import Call, Message, parse_arguments
from ..formats.base import CallFormat
from ..tools import Tool

_SYSTEM_ROLES = "system", "developer"
_HOW_TO_CALL = (
    "If no tool helps, answer in plain text. To use a tool, your reply MUST be a function call in"
    " this format, with the values that the user's request needs:"
)


@dataclass(frozen=True)
class Draft:
    """What a template is about to be given."""

    messages: list[Message]
    tools: list[Tool]
    form: CallFormat  # for calls that are written as text
    calls_are_optional: bool = False  # no grammar starts a call, so the model must be told how
    has_prefill: bool = False  # the last message is to be continued
    opaque: bool = False  # the template sees placeholders, and not the texts
    reasoning_needs_calls: bool = False  # the template drops that of a turn with only text


Repair = Callable[[Draft], Draft]


def _joined(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        text="\n\n".join(message.text for message in run if message.text),
        reasoning="\n\n".join(message.reasoning for message in run if message.reasoning),
        calls=tuple(call for message in run for call in message.calls),
    )


def _join_runs(draft: Draft, role: str, after: str) -> Draft:
    """Joins each message of `role` to the one before, if that one's role is `after`.

    A run is joined at once, since joining pair by pair would take quadratic time.
    """
    runs: list[list[Message]] = []
    for message in draft.messages:
        follows = bool(runs) and runs[-1][0].role == after
        # Text is shown before calls, so text that came after them cannot join their turn.
        if message.role == role and follows and not (message.text and runs[-1][-1].calls):
            runs[-1].append(message)
        else:
            runs.append([message])
    return replace(draft, messages=[*map(_joined, runs)])


def join_leading_systems(draft: Draft) -> Draft:
    leading = [*takewhile(lambda message: message.role == "system", draft.messages)]
    rest = draft.messages[len(leading) :]
    return replace(draft, messages=[_joined(leading), *rest]) if leading else draft


def join_users(draft: Draft) -> Draft:
    return _join_runs(draft, "user", after="user")


def join_assistants(draft: Draft) -> Draft:
    return _join_runs(draft, "assistant", after="assistant")


def join_user_to_result(draft: Draft) -> Draft:
    return _join_runs(draft, "user", after="tool")


def developer_as_system(draft: Draft) -> Draft:
    messages = [replace(m, role="system") if m.role == "developer" else m for m in draft.messages]
    return replace(draft, messages=messages)


def drop_empty_turns(draft: Draft) -> Draft:
    """A tool's empty result stays, since it answers a call."""
    said = len(draft.messages) - draft.has_prefill
    kept = [m for m in draft.messages[:said] if m.text.strip() or m.calls or m.role == "tool"]
    return replace(draft, messages=kept + draft.messages[said:] or [Message("user")])


def _fold_systems(draft: Draft, start: int) -> Draft:
    """Moves each system turn from `start` on into the user turn just after it, or makes it one."""
    folded, waiting = draft.messages[:start], []
    for message in draft.messages[start:]:
        if message.role in _SYSTEM_ROLES:
            waiting.append(Message("user", message.text))
            continue
        if message.role == "user":
            message = replace(message, text=_joined([*waiting, message]).text)
        elif waiting:
            folded.append(_joined(waiting))
        folded.append(message)
        waiting = []
    return replace(draft, messages=folded + ([_joined(waiting)] if waiting else []))


def fold_later_systems(draft: Draft) -> Draft:
    return _fold_systems(draft, 1)


def fold_all_systems(draft: Draft) -> Draft:
    return _fold_systems(draft, 0)


def user_first(draft: Draft) -> Draft:
    """Puts an empty user turn before an assistant's greeting, or after a lone system turn."""
    leading = [*takewhile(lambda message: message.role in _SYSTEM_ROLES, draft.messages)]
    rest = draft.messages[len(leading) :]
    if rest and rest[0].role == "user":
        return draft
    return replace(draft, messages=[*leading, Message("user"), *rest])


def fill_empty_turns(draft: Draft) -> Draft:
    """Gives a space to the empty turns that a conversation's order needs."""
    messages = [
        replace(m, text=" ") if m.role in ("user", "tool") and not m.text else m
        for m in draft.messages
    ]
    return replace(draft, messages=messages)


def arguments_as_objects(draft: Draft) -> Draft:
    """Wraps arguments that were cut off, or are otherwise no object."""

    def wrapped(call: Call) -> Call:
        if isinstance(parse_arguments(call.arguments), dict):
            return call
        return call._replace(arguments=json.dumps({"arguments": call.arguments}))

    messages = [
        replace(m, calls=tuple(map(wrapped, m.calls))) if m.calls else m for m in draft.messages
    ]
    return replace(draft, messages=messages)


def name_results(draft: Draft) -> Draft:
    names: dict[str | None, str] = {}
    named = []
    for message in draft.messages:
        names |= {call.id: call.name for call in message.calls}
        unnamed = message.role == "tool" and not message.name
        named.append(replace(message, name=names.get(message.call_id)) if unnamed else message)
    return replace(draft, messages=named)


def one_call_a_turn(draft: Draft) -> Draft:
    """Splits parallel calls into turns, each just before its result, as a template shows no ids."""
    split: list[Message] = []
    runs = [list(run) for _, run in groupby(draft.messages, lambda m: m.role == "tool")]
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        for message in run:
            if len(message.calls) < 2:
                split.append(message)
                continue
            results = following if message is run[-1] else []
            places = {result.call_id: place for place, result in enumerate(results)}
            for index, call in enumerate(sorted(message.calls, key=lambda c: places.get(c.id, -1))):
                split.append(replace(Message("assistant") if index else message, calls=(call,)))
                if results and results[0].call_id == call.id:
                    split.append(results.pop(0))
    return replace(draft, messages=split)


def text_apart_from_calls(draft: Draft) -> Draft:
    split: list[Message] = []
    for message in draft.messages:
        if message.text and message.calls:
            moved = message.reasoning if draft.reasoning_needs_calls else ""
            split.append(replace(message, calls=(), reasoning="" if moved else message.reasoning))
            split.append(Message("assistant", reasoning=moved, calls=message.calls))
        else:
            split.append(message)
    return replace(draft, messages=split)


def history_as_text(draft: Draft) -> Draft:
    """Writes calls as the model would, and gives their results to the user."""
    plain: list[Message] = []
    for is_result, run in groupby(draft.messages, lambda message: message.role == "tool"):
        if is_result:
            plain.append(_joined([Message("user", f"The tool returned: {m.text}") for m in run]))
            continue
        for message in run:
            calls = [(call.name, call.arguments) for call in message.calls]
            written = draft.form.write(calls) if calls else ""
            plain.append(replace(message, text=message.text + written, calls=()))
    return replace(draft, messages=plain)


def tools_as_text(draft: Draft) -> Draft:
    """Lists the tools in the system turn."""
    if not draft.tools:
        return draft
    messages = list(draft.messages)
    lines = [messages.pop(0).text] if messages and messages[0].role == "system" else []
    lines.append("You can call these tools:")
    lines += (json.dumps(t.for_template()["function"], ensure_ascii=False) for t in draft.tools)
    if draft.calls_are_optional:
        # Small models copy the example, so it calls a real tool.
        first = draft.tools[0]
        keys = first.schema.get("properties")
        blanks = dict.fromkeys(islice(keys, 3) if isinstance(keys, dict) else (), "...")
        example = draft.form.write([(first.name, json.dumps(blanks, ensure_ascii=False))])
        lines += ["", _HOW_TO_CALL, example]
    return replace(draft, messages=[Message("system", "\n".join(lines)), *messages], tools=[])


def opaque_texts(draft: Draft) -> Draft:
    """For a template that cuts or drops a text because of what it says."""
    return replace(draft, opaque=True)


def as_transcript(draft: Draft) -> Draft:
    """Writes all turns into one user turn, which any template shows."""
    said = len(draft.messages) - draft.has_prefill
    if [message.role for message in draft.messages[:said]] == ["user"]:
        return draft
    turns = [f"{m.name or m.role}: {m.text}" for m in draft.messages[:said]]
    return replace(draft, messages=[Message("user", "\n\n".join(turns)), *draft.messages[said:]])


# From the least change to the most. They are tried in this order.
REPAIRS: tuple[Repair, ...] = (
    developer_as_system,
    join_leading_systems,
    fold_later_systems,
    drop_empty_turns,
    join_users,
    join_assistants,
    user_first,
    fill_empty_turns,
    arguments_as_objects,
    name_results,
    one_call_a_turn,
    fold_all_systems,
    text_apart_from_calls,
    join_user_to_result,
    opaque_texts,
    history_as_text,
    tools_as_text,
    as_transcript,
)
# They are applied in this order, in which none undoes an earlier one.
_STAGES: tuple[Repair, ...] = (
    developer_as_system,
    arguments_as_objects,
    history_as_text,
    drop_empty_turns,
    join_leading_systems,
    tools_as_text,
    fold_later_systems,
    fold_all_systems,
    join_users,
    join_assistants,
    join_user_to_result,
    name_results,
    one_call_a_turn,
    text_apart_from_calls,
    user_first,
    fill_empty_turns,
    as_transcript,
    opaque_texts,
)


class Variants:
    """The repaired forms of one draft.

    A search asks for many sets of repairs, and most repairs find nothing to do. So each result is
    kept, and a repair that changes nothing gives back the very same object.
    """

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._results: dict[tuple[int, Repair], Draft] = {}

    def repaired(self, repairs: Collection[Repair]) -> Draft:
        draft = self._draft
        for repair in _STAGES:
            if repair in repairs:
                if (key := (id(draft), repair)) not in self._results:
                    result = repair(draft)
                    self._results[key] = draft if result == draft else result
                draft = self._results[key]
        return draft
