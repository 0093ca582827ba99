"""Bounds on what one request may hold. Those on sampling options are in `sampling/params.py`."""

import json

import numpy as np

from ...engine.chat.limits import json_structure
from ...sampling.errors import invalid
from .errors import ApiError

LARGE_BODY_BYTES = 2**17
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 200_000
MAX_JSON_VALUES = 4_000_000
MAX_TOOLS = 1_024
MAX_PROMPTS = 4_096
MAX_PROMPT_TOKENS = 2**24  # the tokens of all the prompts, times n
MAX_REPEATED_LOGPROBS = 2**19  # prompt logprobs, in the choices after the first
MAX_COUNTED_TOKENS = 2**20  # for the routes that only tokenise, unless the context is longer
MAX_UNREAD_TOKENS = 20_000  # that a stream may fall behind, beyond its socket's buffer


def check_json_size(body: bytes) -> None:
    """Reads only brackets, commas and quotes, so a body is refused before it becomes objects."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if len(body) <= MAX_JSON_VALUES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    opens, closes, commas = json_structure(body)
    if np.count_nonzero(opens) > MAX_JSON_CONTAINERS:
        raise ApiError(413, f"the body has more than {MAX_JSON_CONTAINERS:,} objects and lists")
    if np.count_nonzero(commas) >= MAX_JSON_VALUES:
        raise ApiError(413, f"the body has more than {MAX_JSON_VALUES:,} values")
    brackets = np.flatnonzero(opens | closes)
    steps = np.where(opens[brackets[: 2 * MAX_JSON_CONTAINERS]], 1, -1)
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")


def check_prompts_size(tokens: int, n: int, prompt_logprobs: int | None) -> None:
    """Each choice has its own copy of its prompt, and a reply may repeat it for each."""
    if tokens * n > MAX_PROMPT_TOKENS:
        reason = f" times the prompts' tokens is over {MAX_PROMPT_TOKENS:,}; split the request"
        raise invalid("n", reason)
    each = 0 if prompt_logprobs is None else tokens * (1 + prompt_logprobs)
    if each * (n - 1) > MAX_REPEATED_LOGPROBS:
        reason = f" would repeat over {MAX_REPEATED_LOGPROBS:,} prompt logprobs"
        raise invalid("n", f"{reason}; score the prompt in a request of its own")
