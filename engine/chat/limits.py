"""Bounds on the size of a conversation."""

import json

import numpy as np

from ...sampling.errors import invalid
from .conversation import Conversation

MAX_MESSAGES = 10_000
MAX_TEMPLATE_VALUES = 250_000  # in each of: tools, earlier calls' arguments, template variables
MAX_TEMPLATE_LEVELS = 4_000_000  # the depths of those values, added up

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def json_structure(text: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the marks outside strings: which open a container, which close one, and the commas."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    return opens, (marks == ord("]")) | (marks == ord("}")), marks == ord(",")


def _levels(text: str) -> int:
    """The depths of a text's values, added up. For a text of few containers, a quick bound."""
    if (containers := text.count("[") + text.count("{")) <= 8:
        return containers * (containers + text.count(","))
    opens, closes, commas = json_structure(text.encode(errors="replace"))
    depths = (opens.astype(np.int8) - closes).cumsum(dtype=np.int32)
    return int(depths[opens | commas].clip(0).sum(dtype=np.int64))


def check_conversation_size(conversation: Conversation) -> None:
    """What a body's shape does not bound: tool results, stored history and JSON inside strings."""
    if (count := len(conversation.messages)) > MAX_MESSAGES + 1:  # a system prompt may come apart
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
