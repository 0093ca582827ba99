"""Bounds on the size of a conversation."""

import json

import numpy as np

from ...sampling.errors import invalid
from .conversation import Conversation

MAX_MESSAGES = 10_000
MAX_TEMPLATE_VALUES = 250_000  # for each of tools, past calls and template variables
MAX_TEMPLATE_LEVELS = 4_000_000  # the sum of those values' nesting depths
MAX_TYPED_TOKENS = 250_000  # control tokens that are spelt out in texts, and must be escaped

_SLICE = 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def json_structure(text: bytes) -> tuple[bytes, np.ndarray]:
    """Returns the text less its escaped quotes, and its punctuation outside strings.

    A string leaves its closing quote there.
    """
    parts, carried = [], b""
    for start in range(0, len(text), _SLICE):  # other threads can run between slices
        part = (carried + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" * part.endswith(b"\\")
        parts.append(part.removesuffix(carried))
    unescaped = b"".join(parts)
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    return unescaped, marks[~np.logical_xor.accumulate(marks == ord('"'))]


def json_depths(marks: np.ndarray) -> np.ndarray:
    """The containers that are open after each mark."""
    return _STEPS[marks].cumsum(dtype=np.int32)


def _levels(text: str) -> int:
    """Sums the nesting depths of a JSON text's values. With few containers it is an upper bound."""
    if (containers := text.count("[") + text.count("{")) <= 8:
        return containers * (containers + text.count(","))
    _, marks = json_structure(text.encode(errors="replace"))
    starts_a_value = (_STEPS[marks] > 0) | (marks == ord(","))
    return int(json_depths(marks)[starts_a_value].clip(0).sum(dtype=np.int64))


def check_conversation_size(conversation: Conversation) -> None:
    """Bounds what a body's own limits miss: tool results, stored history and JSON in strings."""
    if (
        count := len(conversation.messages)
    ) > MAX_MESSAGES + 1:  # the system prompt may be a field apart
        reason = f" come to {count:,} with tool results and any stored history"
        raise invalid("messages", f"{reason}; the limit is {MAX_MESSAGES:,}")
    # Templates write these out with indentation, which can be a hundred times their size.
    arguments = [call.arguments for message in conversation.messages for call in message.calls]
    schemas = [json.dumps(tool.parameters) for tool in conversation.tools.tools]
    variables = [json.dumps(conversation.template_variables)]
    fields = {"messages": arguments, "tools": schemas, "chat_template_kwargs": variables}
    for field, texts in fields.items():
        counts = (
            sum(text.count(mark) for text in texts for mark in each) for each in ("[{,", "]}")
        )
        if max(counts) > MAX_TEMPLATE_VALUES:
            reason = f" hold JSON of more than {MAX_TEMPLATE_VALUES:,} values"
            raise invalid(field, reason)
        if sum(map(_levels, texts)) > MAX_TEMPLATE_LEVELS:
            reason = f" hold JSON whose depths add up to over {MAX_TEMPLATE_LEVELS:,}"
            raise invalid(field, reason)
