"""The requests that real clients send after a tool has run, with no client installed.

Each has the fields and nesting that `make test-clients` recorded, and words of our own.
"""

import json
import re
from pathlib import Path

import pytest

from tests.clients.harness import PAGE, call, template
from tests.server.hosted import hosting
from tests.server.scripted import ScriptedEngine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION, THOUGHT, SAID, RESULT = "Is it warm?", "There is a tool.", "Asking.", "Sunny."
INPUT = {"city": "Paris"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CLOSED = SCHEMA | {"additionalProperties": False}
ZOD = {"$schema": "http://json-schema.org/draft-07/schema#", **CLOSED}
WEATHER = {"name": "weather", "description": "Gives the weather."}
CALLED = {"name": "weather", "arguments": json.dumps(INPUT)}
CACHED = {"cache_control": {"type": "ephemeral"}}
USER = {"role": "user", "content": QUESTION}
USAGE = {"stream_options": {"include_usage": True}}


def parts(*texts, kind="text", **fields):
    return [{"type": kind, "text": text, **fields} for text in texts]


def message(role, *texts, **fields):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": parts(*texts, kind=kind), **fields}


def chat(function, assistant=(), **fields):
    calls = [{"id": "call_1", "type": "function", "function": CALLED}]
    turns = [
        USER,
        {"role": "assistant", "content": SAID, "tool_calls": calls, **dict(assistant)},
        {"role": "tool", "tool_call_id": "call_1", "content": RESULT},
    ]
    tools = [{"type": "function", "function": WEATHER | function}]
    return CHAT, {"messages": turns, "tools": tools, **fields}


def messages(tool, result, opening=(USER,), more_tools=(), **fields):
    blocks = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "abc"},
        *parts(SAID),
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": INPUT},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": RESULT} | result
    turns = [
        *opening,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
    ]
    return MESSAGES, {"messages": turns, "tools": [WEATHER | tool, *more_tools], **fields}


def function(parameters, strict):
    return {"type": "function", **WEATHER, "parameters": parameters, "strict": strict}


def responses(tools, *items, **fields):
    return RESPONSES, {"input": list(items), **({"tools": tools} if tools else {}), **fields}


# The ids of a stored response take the places of RS_ID and MSG_ID.
BARE_REASONING = {"type": "reasoning", "id": "RS_ID", "summary": []}
REASONING = BARE_REASONING | {"id": "rs_1", "content": parts(THOUGHT, kind="reasoning_text")}
DONE = {"status": "completed"}
REPLY = {"type": "message", "id": "msg_1", "role": "assistant", **DONE}
REPLY["content"] = parts(SAID, kind="output_text", annotations=[], logprobs=[])
CALL = {"type": "function_call", "call_id": "call_1", **CALLED}
OUTPUT = {"type": "function_call_output", "call_id": "call_1", "output": RESULT}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "edit", "description": "Edits.", "format": LARK}
NAMESPACE = {"type": "namespace", "name": "notes", "description": "Notes."}
NAMESPACE["tools"] = [function(CLOSED, False) | {"name": "read"}]
CODEX_OPENING = [
    message("developer", "Write code.", id="msg_2"),
    message("developer", "No skills.", "Only read.", id="msg_3"),
    message("user", "The folder is empty.", id="msg_4"),
    message("user", QUESTION, id="msg_5"),
    REASONING | {"encrypted_content": None},
    REPLY,
]
CODEX = {
    "tool_choice": "auto",
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a",
    "client_metadata": {"turn_id": "b"},
}
SHAPES = {
    "codex": responses(
        [function(CLOSED, False), NAMESPACE, {"type": "web_search", "external_web_access": False}],
        *CODEX_OPENING,
        CALL | {"id": "fc_1", **DONE},
        OUTPUT | {"id": "fco_1"},
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        **CODEX,
    ),
    "codex, with its tools in the input": responses(
        None,
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [
                NAMESPACE | {"name": "functions", "tools": [CUSTOM, function(CLOSED, False)]}
            ],
        },
        *CODEX_OPENING,
        {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "Paris"}
        | {"namespace": "functions", **DONE},
        {"type": "custom_tool_call_output", "call_id": "c"}
        | {"output": parts("Done.", RESULT, kind="input_text")},
        parallel_tool_calls=False,
        reasoning={"effort": "medium", "context": "all_turns"},
        text={"verbosity": "low"},
        **CODEX,
    ),
    "claude code": messages(
        {"input_schema": CLOSED},
        CACHED,
        [
            {"role": "user", "content": parts("A reminder.", QUESTION)},
            {"role": "system", "content": "The folder is empty."},
        ],
        [{"name": "later", "description": "", "input_schema": SCHEMA, "defer_loading": True}],
        system=parts("x-anthropic-billing-header: a=1;") + parts("Write code.", "Ask.", **CACHED),
        metadata={"user_id": "{}"},
        max_tokens=32000,
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    ),
    "ai sdk, responses": responses(
        [function(ZOD, False)],
        {"role": "user", "content": parts(QUESTION, kind="input_text")},
        *({"type": "item_reference", "id": id} for id in ("RS_ID", "MSG_ID")),
        CALL,
        OUTPUT,
        tool_choice="auto",
    ),
    "ai sdk, chat": chat({"parameters": ZOD}, tool_choice="auto", **USAGE),
    "ai sdk, messages": messages(
        {"input_schema": ZOD, "eager_input_streaming": True},
        {},
        max_tokens=4096,
        tool_choice={"type": "auto"},
    ),
    "langchain, responses": responses(
        [function(SCHEMA, False)],
        USER | {"type": "message"},
        BARE_REASONING | {"content": [], "status": "in_progress"},
        message("assistant", SAID, id="msg_1"),
        CALL | {"id": "fc_1"},
        OUTPUT,
    ),
    "langchain, chat": chat({"parameters": SCHEMA}),
    "langchain, messages": messages({"input_schema": SCHEMA}, {"is_error": False}, max_tokens=4096),
    "litellm, responses": responses(
        [function(SCHEMA, None) | {"description": None}],
        *(message("user", QUESTION), BARE_REASONING, message("assistant", SAID), CALL, OUTPUT),
    ),
    "litellm, chat": chat({"parameters": SCHEMA}, {"reasoning_content": THOUGHT}),
    "litellm, messages": messages(
        {"input_schema": SCHEMA, "type": "custom"}, {}, max_tokens=128000
    ),
    "openai-agents, responses": responses(
        [function(CLOSED | {"title": "weather_args"}, True)],
        *(USER, REASONING | DONE, REPLY, CALL | {"id": "fc_1", **DONE}, OUTPUT),
        include=[],
    ),
    "openai-agents, chat": chat({"parameters": CLOSED | {"title": "weather_args"}, "strict": True}),
    "pydantic-ai, responses": responses(
        [function(CLOSED, True)],
        USER,
        REASONING | {"encrypted_content": None},
        *({"role": "assistant", "content": SAID}, CALL, OUTPUT),
        tool_choice="auto",
    ),
    "pydantic-ai, chat": chat(
        {"parameters": CLOSED, "strict": True}, {"reasoning": THOUGHT}, tool_choice="auto", **USAGE
    ),
    "pydantic-ai, messages": messages(
        {"input_schema": CLOSED},
        {"content": parts(RESULT), "is_error": False},
        max_tokens=16384,
        tool_choice={"type": "auto"},
    ),
}
CALL_IN_A_STREAM = {
    CHAT: '"finish_reason":"tool_calls"',
    RESPONSES: "event: response.function_call_arguments.done",
    MESSAGES: '"stop_reason":"tool_use"',
}


@pytest.fixture(scope="module", params=["qwen3", "smollm2"])  # the second knows nothing of tools
def served(request, byte_model, tmp_path_factory):
    engine = ScriptedEngine(byte_model, template(request.param), max_model_len=4096)
    folder = tmp_path_factory.mktemp("shapes")
    with hosting("m", folder, "--reasoning-parser=qwen3", scripted=engine) as server:
        yield engine, server


@pytest.mark.parametrize(("path", "body"), SHAPES.values(), ids=SHAPES)
def test_the_history_reaches_the_prompt_and_a_call_comes_back(served, path, body):
    engine, server = served
    engine.script(f"<think>{THOUGHT}</think>{SAID}", 100)
    reasoning, reply = server.client.responses.create(model="m", input=QUESTION).output
    text = json.dumps(body).replace("RS_ID", reasoning.id).replace("MSG_ID", reply.id)
    engine.script(call("weather", city="Rome"), 100)
    answer = server.http.post(path, json=json.loads(text) | {"model": "m", "stream": True})
    assert CALL_IN_A_STREAM[path] in answer.text
    (prompt,) = engine.prompts
    in_order = ".*".join(map(re.escape, ["weather", QUESTION, SAID, "Paris", RESULT]))
    assert re.search(in_order, prompt, re.DOTALL), prompt


def test_the_page_names_the_versions_that_are_pinned():
    folder = Path(__file__).parent
    pins = json.loads((folder / "package.json").read_text())["dependencies"]
    pins |= re.findall(r"(?m)^([\w-]+).*==(.+)", (folder / "requirements.txt").read_text())
    assert dict(re.findall(r"`([@\w/-]+)` (\d+\.\d+\.\d+)", PAGE.read_text())) == pins
