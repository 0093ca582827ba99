"""Harmony, in which gpt-oss writes a reply as messages, each on a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

The prompt writes the first `<|start|>assistant`. An answer goes to the channel `final`, and ends
with `<|return|>`. A recipient may also stand before the channel.
"""

import re
from typing import NamedTuple

from .reader import ParseStep, ReplyReader

START, CHANNEL, CONSTRAIN, MESSAGE = (
    "<|start|>assistant",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
)
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
BOUNDARY = END + START
ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
PREAMBLE_HEADER = f"{CHANNEL}commentary{MESSAGE}"
FINAL_HEADERS = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}"
# The model knows the efforts low, medium and high, but its template prints any word.
NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

_HEADER_CHARACTERS = 200  # besides a tool's name


class Header(NamedTuple):
    is_analysis: bool = False
    recipient: str = ""
    tool: str | None = None  # the recipient, if that is one of the request's tools


def uses_channels(template: str) -> bool:
    return all(marker in template for marker in ("<|start|>", CHANNEL, MESSAGE))


def read_header(reader: ReplyReader) -> ParseStep[Header]:
    """Moves past a message's header. Where there is none, all that follows is text."""
    start, openers = reader.position, (START, CHANNEL, "to=")
    yield from reader.skip_space()
    for opener in openers:
        if (yield from reader.comes_next(opener)):
            break
    else:
        reader.position = len(reader.chars) if reader.cut_within(*openers) else start
        return Header()
    limit = reader.position + _HEADER_CHARACTERS + max(map(len, reader.tool_names), default=0)
    while reader.position < limit and (yield from reader.peek()):
        if (yield from reader.skip(MESSAGE)):
            return _parse_header(reader.since(start), reader.tool_names)
        reader.position += 1
    if not (reader.cut_off and reader.position < limit):
        reader.position = start
    return Header()


def skip_end_of_message(reader: ReplyReader) -> ParseStep[bool]:
    """A text may mention a closing token, so only the next message or the end confirms one."""
    start = reader.position
    for closer in END, CALL, RETURN:
        if (yield from reader.skip(closer)):
            if (yield from reader.skip(START)):
                return True
            if not (yield from reader.peek()) or reader.cut_within(START):
                reader.position = len(reader.chars)
                return True
            reader.position = start
    return False


def _parse_header(text: str, tool_names: frozenset[str]) -> Header:
    is_analysis = f"{CHANNEL}analysis" in text
    if not (found := re.search(r"to=([^\s<]+)", text)) or found[1] == "assistant":
        return Header(is_analysis)
    addressed = text[found.start(1) :]
    for name in sorted(tool_names, reverse=True):  # a name may hold a space
        if re.match(rf"(functions\.)?{re.escape(name)}[\s<]", addressed):
            return Header(is_analysis, found[1], name)
    return Header(is_analysis, found[1])
