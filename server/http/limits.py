"""Bounds on what one request may hold. Those on sampling options are in `sampling/params.py`."""

import json

import numpy as np

from ...engine.chat.limits import MAX_MESSAGES, json_depths, json_structure
from ...sampling.errors import invalid
from ...sampling.params import MAX_BAD_WORD_TOKENS, MAX_BIAS_ENTRIES, MAX_STOP_STRINGS
from .errors import ApiError

LARGE_BODY_BYTES = 2**17
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 200_000
MAX_JSON_VALUES = 4_000_000
MAX_JSON_STRINGS = 1_000_000  # keys included
MAX_JSON_KEYS = 500_000
MAX_OBJECT_KEYS = 100_000
MAX_TOOLS = 1_024
MAX_PROMPTS = 4_096
MAX_WAITING_CHOICES = 16_384  # of one request, beyond the slots, unless the queue is longer
LARGE_REQUESTS_AT_ONCE = 4  # all requests together may have this many times those choices
FEW_CHOICES = 8
MAX_PROMPT_TOKENS = 2**24  # the tokens of all the prompts, times n
MAX_REPEATED_LOGPROBS = 2**19  # prompt logprobs, in the choices after the first
MAX_COUNTED_TOKENS = 2**20  # for the routes that only tokenise, unless the context is longer
MAX_REPLY_ENTRIES = 2**23  # tokens and alternatives, in a reply that is sent whole
MAX_UNREAD_TOKENS = 20_000  # that a stream may fall behind, beyond its socket's buffer

_PROMPT_FIELDS = "prompt", "text", "input_ids"  # as a list of numbers, each is one prompt
# A small body is built first, and its fields' own checks apply these limits.
_MAX_ENTRIES = dict.fromkeys(_PROMPT_FIELDS, MAX_PROMPTS) | {
    "messages": MAX_MESSAGES,
    "tools": MAX_TOOLS,
    "logit_bias": MAX_BIAS_ENTRIES,
    "bad_words": MAX_BAD_WORD_TOKENS,
    "stop": MAX_STOP_STRINGS,
}


def check_json_size(body: bytes) -> None:
    """Reads only punctuation, so a body is refused before it becomes objects."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    is_large = len(body) > LARGE_BODY_BYTES
    if not is_large and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    text, marks = json_structure(body)
    opens = (marks == ord("[")) | (marks == ord("{"))
    for found, most, what in (
        (np.count_nonzero(opens), MAX_JSON_CONTAINERS, "objects and lists"),
        (np.count_nonzero(marks == ord(",")) + 1, MAX_JSON_VALUES, "values"),
        (np.count_nonzero(marks == ord(":")), MAX_JSON_KEYS, "keys"),
        (np.count_nonzero(marks == ord('"')), MAX_JSON_STRINGS, "strings"),
    ):
        if found > most:
            raise ApiError(413, f"the body has more than {most:,} {what}")
    depths = json_depths(marks)
    if depths.max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
    if is_large:
        _check_entries(text, marks, depths)
        _check_keys(marks, depths)


def _check_keys(marks: np.ndarray, depths: np.ndarray) -> None:
    """In the order of their depths, each object's brace is followed by its own colons."""
    places = np.flatnonzero((marks == ord("{")) | (marks == ord(":")))
    braces = np.flatnonzero(marks[places[depths[places].argsort(kind="stable")]] == ord("{"))
    if np.diff(braces, append=len(places)).max(initial=0) - 1 > MAX_OBJECT_KEYS:
        raise ApiError(413, f"an object in the body has more than {MAX_OBJECT_KEYS:,} keys")


def _check_entries(text: bytes, marks: np.ndarray, depths: np.ndarray) -> None:
    """Counts the entries of each top-level field."""
    colons = np.flatnonzero((marks == ord(":")) & (depths == 1))
    commas = np.flatnonzero((marks == ord(",")) & (depths == 2))
    counts = 1 + np.diff(np.searchsorted(commas, colons), append=len(commas))
    if not len(long := np.flatnonzero(counts > min(_MAX_ENTRIES.values()))):
        return
    quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == ord('"'))
    keys = np.searchsorted(np.flatnonzero(marks == ord('"')), colons[long]) - 1
    for colon, count, key in zip(colons[long], counts[long], keys, strict=True):
        if key < 0:  # it is not JSON, as the parser will say
            continue
        name = text[quotes[2 * key] + 1 : quotes[2 * key + 1]].decode(errors="replace")
        is_one_prompt = name in _PROMPT_FIELDS and marks[colon + 2] == ord(",")
        if count > (most := _MAX_ENTRIES.get(name, count)) and not is_one_prompt:
            raise ApiError(400, f"{name} has {count:,} entries; the limit is {most:,}", name)


def check_reply_size(entries: int) -> None:
    if entries > MAX_REPLY_ENTRIES:
        raise ApiError(
            400,
            f"the reply has over {MAX_REPLY_ENTRIES:,} tokens and logprobs, which is the most that "
            "is sent whole; set stream, or split the request",
            "stream",
        )


def check_prompts_size(tokens: int, n: int, prompt_logprobs: int | None) -> None:
    """Each choice has its own copy of its prompt, and a reply may repeat it for each."""
    if tokens * n > MAX_PROMPT_TOKENS:
        reason = f" times the prompts' tokens is over {MAX_PROMPT_TOKENS:,}; split the request"
        raise invalid("n", reason)
    each = 0 if prompt_logprobs is None else tokens * (1 + prompt_logprobs)
    if each * (n - 1) > MAX_REPEATED_LOGPROBS:
        reason = f" would repeat over {MAX_REPEATED_LOGPROBS:,} prompt logprobs"
        raise invalid("n", f"{reason}; score the prompt in a request of its own")
