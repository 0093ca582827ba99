import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.engine.chat.conversation import Message
from tokenloom.engine.chat.formats import GENERIC
from tokenloom.engine.chat.limits import MAX_MESSAGES
from tokenloom.engine.chat.template.repairs import REPAIRS, Draft, Variants
from tokenloom.engine.chat.tools import Tool
from tokenloom.sampling.errors import InvalidRequestError
from tokenloom.server.http import limits
from tokenloom.server.http.errors import ApiError

USER = {"role": "user", "content": "a"}
JSON = {"content-type": "application/json"}
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
TOOLS = [{"type": "function", "name": f"f{i}", "function": {"name": f"f{i}"}} for i in range(1025)]
SCHEMA = {"properties": {f"name{i}": {"type": "string"} for i in range(20_000)}}
RESULTS = [{"type": "tool_result", "tool_use_id": "1", "content": "a"}] * 10_002
CALL = {"id": "1", "function": {"name": "f", "arguments": "[" + "[]," * 9_000_000 + "[]]"}}
WIDE = {"type": "function", "function": {"name": "f", "parameters": {"enum": [0] * 250_000}}}
DEEP = {"name": "f", "arguments": "[" * 500 + "0," * 200_000 + "0" + "]" * 500}
UNBALANCED = {"name": "f", "arguments": "[" * 9 + "]" * 30_000_000}
CASES = {
    "messages": (CHAT, {"messages": [USER] * 10_001}, "messages.*10,?000"),
    "turns": (MESSAGES, {"messages": [USER] * 10_001}, "messages.*10,?000"),
    "items": ("/v1/responses", {"input": [USER] * 10_001}, "input.*10000"),
    "counted messages": ("/tokenize", {"messages": [USER] * 10_001}, "messages.*10,?000"),
    "tools": (CHAT, {"messages": [USER], "tools": TOOLS}, "tools.*1,?024"),
    "anthropic tools": (MESSAGES, {"messages": [USER], "tools": TOOLS}, "tools.*1,?024"),
    "responses tools": ("/v1/responses", {"input": "a", "tools": TOOLS}, "tools.*1,?024"),
    "results": (MESSAGES, {"messages": [USER | {"content": RESULTS}]}, "messages.*10,000"),
    "arguments": (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
        "messages.*250,000",
    ),
    "tool schemas": (CHAT, {"messages": [USER], "tools": [WIDE]}, "tools.*250,000"),
    "deep arguments": (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [CALL | {"function": DEEP}]}]},
        "messages.*4,000,000",
    ),
    "closing brackets": (
        CHAT,
        {"messages": [{"role": "assistant", "tool_calls": [CALL | {"function": UNBALANCED}]}]},
        "messages.*250,000",
    ),
    "template variables": (
        CHAT,
        {"messages": [USER], "chat_template_kwargs": {"custom_tools": [0] * 250_001}},
        "chat_template_kwargs.*250,000",
    ),
    "repeated logprobs": (
        TEXT,
        {"prompt": [5] * 500, "n": 128, "prompt_logprobs": 20},
        "n would.*524,288",
    ),
    "prompts": (TEXT, {"prompt": ["a"] * 4097}, "prompt.*4,096"),
    "texts": ("/generate", {"text": ["a"] * 4097}, "text.*4,096"),
    "n": (TEXT, {"prompt": "a", "n": 10**7}, "n must.*128"),
    "choices": (TEXT, {"prompt": ["a"] * 200, "n": 128}, "n times the prompts"),
    "stops": (TEXT, {"prompt": "a", "stop": ["x"] * 65}, "stop.*64"),
    "stop length": (TEXT, {"prompt": "a", "stop": "x" * 1025}, "stop.*1,024"),
    "bad words": (TEXT, {"prompt": "a", "bad_words": ["x"] * 1025}, "bad_words.*1,024"),
    "bias": (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(1025), 1)}, "bias.*1,024"),
    "schema": (TEXT, {"prompt": "a", "guided_json": SCHEMA}, "guided_json.*256,000"),
    "text": (TEXT, {"prompt": "word " * 6_000_000}, "prompt.*more than 512 tokens"),
    "wrong items": (TEXT, {"prompt": [None] * 3_000_000}, r"prompt\[0\]"),
    "wrong values": (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(1000))}, r"bias\.0"),
    "a late wrong id": (TEXT, {"prompt": [5] * 200_000 + [0.5]}, r"prompt\[200000\]"),
    "scored prompts": (
        TEXT,
        {"prompt": [[5] * 500] * 800, "prompt_logprobs": 20},
        "8,388,608 tokens and logprobs",
    ),
    "detokenize": ("/detokenize", {"tokens": [5] * (2**20 + 1)}, "tokens.*1048576"),
}


@pytest.mark.parametrize("name", CASES)
def test_too_much_is_a_400_that_names_the_field_and_the_limit(server, name):
    path, body, named = CASES[name]
    with suppress(OSError):  # or an earlier peak would hide this one
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    peak = peak_megabytes(server)
    reply = server.http.post(path, json=body | {"model": "m", "max_tokens": 1})
    assert reply.status_code == 400
    assert re.search(named, reply.json()["error"]["message"])
    assert peak_megabytes(server) - peak < 400


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) / 1000 if status.exists() else 0


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_a_413_in_the_routes_own_shape(server, chunked):
    parts = [b" " * 2**20] * 33
    reply = server.http.post(MESSAGES, content=iter(parts) if chunked else b"".join(parts))
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("value", "status"),
    [
        ("[" * 127 + "]" * 127, 200),
        ("[" * 128 + "]" * 128, 400),
        ('{"a":' * 100_000, 400),
        ("[" + "[]," * 200_000 + "[]]", 413),
        ("[" + "0," * 4_000_000 + "0]", 413),
        ("[" + '"",' * 1_000_000 + "0]", 413),
        (json.dumps([dict.fromkeys(range(90_000))] * 6), 413),
        (json.dumps({"a": {}} | dict.fromkeys(range(100_000))), 413),
        (json.dumps([dict.fromkeys(range(60_000))] * 2), 200),
        (json.dumps('\\"' + "[{," * 300_000), 200),
    ],
    ids=[
        *("deep", "too-deep", "far-too-deep", "containers", "values", "strings", "keys"),
        *("wide", "not-too-wide", "in-a-string"),
    ],
)
def test_the_shape_of_the_json_is_bounded(server, value, status, encoding):
    body = f'{{"prompt": "a", "max_tokens": 1, "other": {value}}}'.encode(encoding)
    assert server.http.post(TEXT, content=body, headers=JSON).status_code == status


TRICKY = st.text('"\\[]{},a')


@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)))
def test_depth_is_counted_as_a_parser_would(value):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)

    room = limits.MAX_JSON_DEPTH - depth(value)
    with patch("tokenloom.engine.chat.limits._SLICE", 3):
        limits.check_json_size(f"{'[' * room}{json.dumps(value)}{']' * room}".encode())
        with pytest.raises(ApiError, match="nested"):
            limits.check_json_size(f"[{'[' * room}{json.dumps(value)}{']' * room}]".encode())


@pytest.mark.parametrize(
    ("field", "entry"),
    [("prompt", "a,b"), ("prompt", [1, 2]), ("messages", USER), ("tools", {}), ("stop", "")],
)
def test_a_count_is_refused_from_the_text_of_a_large_body(field, entry):
    def check(count, **others):
        body = {"a": ["\\"] * 99, "b": '"' * limits.LARGE_BODY_BYTES, **others}
        limits.check_json_size(json.dumps(body | {field: [entry] * count, "z": [1, 2]}).encode())

    most = {"prompt": 4096, "messages": 10_000, "tools": 1024, "stop": 64}[field]
    check(most, input_ids=[5] * 9999, inner={field: [entry] * 2 * most})
    with pytest.raises(ApiError, match=f"{field} has {most + 1:,} entries"):
        check(most + 1)


@pytest.mark.parametrize(
    "end",
    ['"top_p": "x"}', '"top_p": }', '"top_p": 1, "max_tokens": 2.0, "other": 1}', '"top_p": NaN}'],
)
def test_a_large_body_is_answered_as_a_small_one_is(server, end):
    def send(padding):
        body = f'{{"prompt": [5, 6.0], "temperature": 0, {end}{" " * padding}'
        reply = server.http.post(TEXT, content=body, headers=JSON)
        content = reply.json()
        return content.get("error") or content["choices"], reply.headers.get("x-ignored-fields")

    assert send(limits.LARGE_BODY_BYTES) == send(0)


def test_a_long_text_that_fits_is_counted_whole(server, piece_reference):
    text = "the quick brown fox " * 10_000
    reply = server.http.post("/tokenize", json={"prompt": text})
    assert reply.json()["tokens"] == piece_reference.tokenizer.encode(text)


def test_the_server_answers_while_it_tokenises_a_long_text(server):
    with ThreadPoolExecutor() as pool:
        counting = pool.submit(server.http.post, "/tokenize", json={"prompt": "the fox " * 250_000})
        times = [time.monotonic()]
        while not counting.done():
            server.http.get("/health").raise_for_status()
            times.append(time.monotonic())
    counting.result().raise_for_status()
    assert max(b - a for a, b in pairwise(times)) < (times[-1] - times[0]) / 2


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_joining_many_turns_takes_time_in_step_with_their_size(role):
    messages, started = [Message(role, "a" * 3000)] * MAX_MESSAGES, time.thread_time()
    (joined,) = (
        Variants(Draft(messages, [Tool("f", None, None, False)], GENERIC))
        .repaired(REPAIRS)
        .messages
    )
    assert time.thread_time() - started < 3
    assert joined.text.count("a" * 3000) == MAX_MESSAGES


def test_the_copies_of_prompts_that_n_makes_are_bounded():
    limits.check_prompts_size(131_072, 128, None)
    limits.check_prompts_size(131_072, 1, 20)
    with pytest.raises(InvalidRequestError, match="n times"):
        limits.check_prompts_size(131_073, 128, None)


def test_unseeded_prompts_of_one_list_draw_apart(server):
    body = {"prompt": ["a"] * 4, "ignore_eos": True, "allowed_token_ids": list(range(5, 300))}
    choices = server.http.post(TEXT, json=body | {"return_token_ids": True}).json()["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4
    assert all(5 <= token < 300 for choice in choices for token in choice["token_ids"])
