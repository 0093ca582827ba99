"""Bounds on what one request may hold. Those on sampling options are in `sampling/params.py`."""

import json

import numpy as np

from ..sampling.errors import InvalidRequestError
from .conversation import Conversation
from .errors import ApiError

LARGE_BODY_BYTES = 2**17
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 200_000
MAX_JSON_VALUES = 4_000_000
MAX_MESSAGES = 10_000
MAX_TOOLS = 1_024
MAX_TEMPLATE_VALUES = 250_000  # in each of: tools, earlier calls' arguments, template variables
MAX_TEMPLATE_LEVELS = 4_000_000  # the depths of those values, added up
MAX_PROMPTS = 4_096
MAX_PROMPT_TOKENS = 2**24  # of all the prompts, times n
MAX_REPEATED_LOGPROBS = 2**19  # of prompts, in the choices after the first
MAX_COUNTED_TOKENS = 2**20  # for the routes that only tokenise, unless the context is longer
MAX_UNREAD_TOKENS = 20_000  # of a stream, beyond what its socket has buffered

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def _structure(text: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
    opens, closes, commas = _structure(text.encode(errors="replace"))
    depths = (opens.astype(np.int8) - closes).cumsum(dtype=np.int32)
    return int(depths[opens | commas].clip(0).sum(dtype=np.int64))


def check_json_size(body: bytes) -> None:
    """Reads only brackets, commas and quotes, so a body is refused before it becomes objects."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if len(body) <= MAX_JSON_VALUES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    opens, closes, commas = _structure(body)
    if np.count_nonzero(opens) > MAX_JSON_CONTAINERS:
        raise ApiError(413, f"the body has more than {MAX_JSON_CONTAINERS:,} objects and lists")
    if np.count_nonzero(commas) >= MAX_JSON_VALUES:
        raise ApiError(413, f"the body has more than {MAX_JSON_VALUES:,} values")
    brackets = np.flatnonzero(opens | closes)
    steps = np.where(opens[brackets[: 2 * MAX_JSON_CONTAINERS]], 1, -1)
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")


def check_conversation_size(conversation: Conversation) -> None:
    """What a body's shape does not bound: tool results, stored history and JSON inside strings."""
    if (count := len(conversation.messages)) > MAX_MESSAGES + 1:  # a system prompt may come apart
        message = f"messages come to {count:,} with tool results and any stored history"
        raise InvalidRequestError("messages", f"{message}; the limit is {MAX_MESSAGES:,}")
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
            message = f"{field} hold JSON of more than {MAX_TEMPLATE_VALUES:,} values"
            raise InvalidRequestError(field, message)
        if sum(map(_levels, texts)) > MAX_TEMPLATE_LEVELS:
            message = f"{field} hold JSON whose depths add up to over {MAX_TEMPLATE_LEVELS:,}"
            raise InvalidRequestError(field, message)


def check_prompts_size(tokens: int, n: int, prompt_logprobs: int | None) -> None:
    """Each choice has its own copy of its prompt, and a reply may repeat it for each."""
    if tokens * n > MAX_PROMPT_TOKENS:
        message = f"n times the prompts' tokens is over {MAX_PROMPT_TOKENS:,}; split the request"
        raise InvalidRequestError("n", message)
    each = 0 if prompt_logprobs is None else tokens * (1 + prompt_logprobs)
    if each * (n - 1) > MAX_REPEATED_LOGPROBS:
        message = f"n would repeat over {MAX_REPEATED_LOGPROBS:,} prompt logprobs"
        raise InvalidRequestError("n", f"{message}; score the prompt in a request of its own")
