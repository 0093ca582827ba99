"""Bounds on what one request may hold. Those on sampling options are in `sampling/params.py`."""

import json

import numpy as np

from .errors import ApiError

MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 200_000
MAX_JSON_VALUES = 4_000_000
MAX_MESSAGES = 10_000
MAX_TOOLS = 1_024
MAX_PROMPTS = 4_096
MAX_COUNTED_TOKENS = 2**20  # for the routes that only tokenise, unless the context is longer
MAX_UNREAD_TOKENS = 20_000  # of a stream, beyond what its socket has buffered

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def check_json_size(body: bytes) -> None:
    """Reads only brackets, commas and quotes, so a body is refused before it becomes objects."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    if len(body) <= MAX_JSON_VALUES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opens = (marks == ord("[")) | (marks == ord("{"))
    if np.count_nonzero(opens) > MAX_JSON_CONTAINERS:
        raise ApiError(413, f"the body has more than {MAX_JSON_CONTAINERS:,} objects and lists")
    if np.count_nonzero(marks == ord(",")) >= MAX_JSON_VALUES:
        raise ApiError(413, f"the body has more than {MAX_JSON_VALUES:,} values")
    brackets = np.flatnonzero(opens | (marks == ord("]")) | (marks == ord("}")))
    steps = np.where(opens[brackets[: 2 * MAX_JSON_CONTAINERS]], 1, -1)
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
