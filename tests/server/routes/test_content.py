"""Parts that hold only text, and loosely typed history, on chat and Messages."""

import base64
import json
import re
from typing import Annotated, get_args, get_origin, get_type_hints

import pytest
from anthropic.types.beta import BetaContentBlockParam

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
each_route = pytest.mark.parametrize("route", [CHAT, MESSAGES])


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def document(source, **fields):
    return {"type": "document", **fields, "source": source}


def encoded(data):
    return base64.b64encode(data).decode()


def words_in(value):
    """The marked words, in order. The one in a file is known by its base64."""
    return re.findall(r"W\d", json.dumps(value).replace(IN_FILE, "W2"))


IN_FILE = encoded('W2 "é"\n'.encode())
PLAIN = {"type": "text", "media_type": "text/plain", "data": "W3"}
REFERENCE = {"type": "tool_reference", "tool_name": "W1"}
INPUT_PARTS = [
    "W1",
    {"text": "W1"},
    {"type": "input_text", "text": "W1"},
    text("W1") | {"citations": [], "cache_control": {"type": "ephemeral"}},
    document(PLAIN, title="W1", context="W2"),
    document({"type": "content", "content": "W1"}),
    document({"type": "content", "content": [text("W1"), text("W2")]}),
    document({"type": "base64", "media_type": "text/csv", "data": IN_FILE}),
    {"type": "search_result", "title": "W1", "source": "W2", "content": [text("W3"), text("W4")]},
    {"type": "file", "file": {"filename": "W1", "file_data": f"data:text/plain;base64,{IN_FILE}"}},
    {"type": "file", "file": {"file_data": IN_FILE}},
    {"type": "file", "file": {"file_data": "data:,W1%20W2"}},
    REFERENCE,
    {"type": "browser_state", "tabs": [{"tab_id": "1", "title": "W1", "url": "W2"}]},
]
HOSTED_RESULTS = {
    "web_search_tool_result": [
        {"type": "web_search_result", "title": "W1", "url": "W2", "encrypted_content": "opaque"}
    ],
    "web_fetch_tool_result": {"type": "web_fetch_result", "url": "W1", "content": document(PLAIN)},
    "advisor_tool_result": {"type": "advisor_result", "text": "W1"},
    "code_execution_tool_result": {"stdout": "W1", "stderr": "W2", "return_code": 0, "content": []},
    "bash_code_execution_tool_result": {"type": "bash_tool_result_error", "error_code": "W1"},
    "text_editor_code_execution_tool_result": {"lines": ["W1", "W2"], "new_start": None},
    "tool_search_tool_result": {"tool_references": [REFERENCE]},
    "mcp_tool_result": [text("W1")],
}
ASSISTANT_PARTS = [
    {"type": "thinking", "thinking": "W1", "signature": "opaque"},
    {"type": "thinking", "thinking": [text("W1"), text("W2")]},
    {"type": "reasoning", "text": "W1"},
    {"type": "reasoning", "reasoning": "W1"},
    {"type": "redacted_thinking", "data": "opaque"},
    {"type": "refusal", "refusal": "W1"},
    {"type": "compaction", "content": "W1", "encrypted_content": "opaque"},
    {"type": "fallback", "from": {"model": "opaque"}, "to": {"model": "opaque"}},
    {"type": "mcp_tool_listing", "mcp_server_name": "opaque", "tools": []},
    *(
        {"type": kind, "id": "a", "name": "W1", "input": {"W2": "W3"}}
        for kind in ("tool_use", "server_tool_use", "mcp_tool_use")
    ),
]
CALL = {"type": "tool_use", "id": "a", "name": "look", "input": {}}


def with_result(route, content, **fields):
    if route == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
        return [turn("user", "Go"), turn("assistant", [CALL]), turn("user", [result])]
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    asked = turn("assistant", None, tool_calls=[call])
    return [turn("user", "Go"), asked, turn("tool", content, tool_call_id="a")]


def assert_all_words_arrive(wire, route, messages):
    prompt = wire.prompt(route, messages=messages)
    assert re.findall(r"W\d", prompt) == words_in(messages)
    assert "opaque" not in prompt


@each_route
@pytest.mark.parametrize("part", INPUT_PARTS, ids=lambda part: str(part)[:50])
def test_every_word_of_a_users_or_a_tools_part_reaches_the_prompt(wire, route, part):
    content = [text("W0"), part, text("W9")]
    assert_all_words_arrive(wire, route, [turn("user", content)])
    assert_all_words_arrive(wire, route, with_result(route, content))


@each_route
@pytest.mark.parametrize("part", ASSISTANT_PARTS, ids=lambda part: part["type"])
def test_every_word_of_an_assistants_part_reaches_the_prompt(wire, route, part):
    history = [turn("user", "W0"), turn("assistant", [part]), turn("user", "W9")]
    assert_all_words_arrive(wire, route, history)


@pytest.mark.parametrize("kind", HOSTED_RESULTS)
def test_a_hosted_tools_result_splits_the_assistants_turn(wire, kind):
    result = {"type": kind, "tool_use_id": "a", "content": HOSTED_RESULTS[kind]}
    blocks = [text("W0"), CALL | {"type": "server_tool_use"}, result, text("W8")]
    history = [turn("user", "Go"), turn("assistant", blocks), turn("user", "W9")]
    assert_all_words_arrive(wire, MESSAGES, history)
    roles = re.findall(r"(user|assistant|tool): ", wire.engine.prompts[0])
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]


def test_these_cases_cover_every_block_of_the_anthropic_sdk():
    forms = [form for form in get_args(BetaContentBlockParam) if get_origin(form) is not Annotated]
    kinds = {get_args(get_type_hints(form)["type"])[0] for form in forms}
    tried = {part.get("type") for part in INPUT_PARTS[1:] + ASSISTANT_PARTS} | {*HOSTED_RESULTS}
    elsewhere = {"tool_result", "tool_addition", "tool_removal", "image", "container_upload"}
    assert kinds - tried == elsewhere


@each_route
@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        document({"type": "base64", "media_type": "application/pdf", "data": IN_FILE}),
        document({"type": "file", "file_id": "a"}),
        {"type": "file", "file": {"file_id": "a"}},
        {"type": "file", "file": {"file_data": encoded(b"%PDF-1.4")}},
        {"type": "file", "file": {"file_data": encoded(b"\xff\xd8")}},
        {"type": "file", "file": {"file_data": "not base64!"}},
        {"type": "text", "text": 5},
    ],
    ids=lambda part: str(part)[:60],
)
def test_a_part_that_is_not_text_is_refused_by_its_path(wire, route, part):
    messages = [turn("user", [text("a"), part])]
    assert wire.refusal(route, messages=messages).startswith("messages[0].content[1]")
    assert wire.refusal(route, messages=with_result(route, [part])).startswith(
        "messages[2].content"
    )


@each_route
@pytest.mark.parametrize(
    "value",
    [{"temp": 21.5, "é": None}, 0, 1.5, False, [1, 2], ["a", "b"], [{"type": "file", "size": 3}]],
    ids=str,
)
def test_a_tools_own_data_is_shown_as_json(wire, route, value):
    as_text = with_result(route, json.dumps(value, ensure_ascii=False))
    assert wire.prompt(route, messages=with_result(route, value)) == wire.prompt(
        route, messages=as_text
    )


@each_route
@pytest.mark.parametrize(("loose", "plain"), [(None, ""), ([], ""), (text("a"), "a")], ids=str)
def test_empty_content_and_a_lone_part(wire, route, loose, plain):
    for history in (
        with_result,
        lambda _, c: [turn("user", c), turn("assistant", c), turn("user", c)],
    ):
        expected = wire.prompt(route, messages=history(route, plain))
        assert wire.prompt(route, messages=history(route, loose)) == expected


def test_a_failed_status_is_an_error(wire):
    failed, is_error, completed, plain = (
        wire.prompt(MESSAGES, messages=with_result(MESSAGES, "no", **fields))
        for fields in ({"status": "failed"}, {"is_error": True}, {"status": "completed"}, {})
    )
    assert failed == is_error != plain == completed


FUNCTION = {"name": "look", "arguments": '{"city": "Köln"}'}
CHAT_CALL = {"id": "a", "type": "function", "function": FUNCTION}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
USE = CALL | {"input": {"city": "Köln"}}


@pytest.mark.parametrize(
    ("assistant", "result"),
    [
        ({"tool_calls": [{"function": FUNCTION}]}, {"role": "tool"}),
        ({"tool_calls": [CHAT_CALL | {"id": 7, "type": None, "index": 0}]}, {"tool_call_id": 7}),
        ({"tool_calls": [CHAT_CALL | {"function": FUNCTION | {"arguments": USE["input"]}}]}, {}),
        ({"function_call": FUNCTION, "tool_calls": []}, {"role": "function", "tool_call_id": None}),
        ({"tool_calls": [CHAT_CALL], "thinking_blocks": [THOUGHT], "reasoning": "Hm."}, {}),
        ({"tool_calls": [CHAT_CALL], "content": [THOUGHT, USE]}, {}),
        ({"content": [THOUGHT, USE], "reasoning_content": None}, {}),
        (
            {"tool_calls": [CHAT_CALL], "annotations": [], "provider_specific_fields": {"a": None}}
            | dict.fromkeys(["content", "refusal", "audio", "function_call", "parsed", "name"]),
            {},
        ),
    ],
)
def test_loose_history_gives_the_prompt_of_exact_history(wire, assistant, result):
    def prompt(assistant, result):
        asked = {"role": "assistant", "reasoning_content": "Hm."} | assistant
        answer = turn("tool", "Rain", tool_call_id="a", name="look") | result
        return wire.prompt(CHAT, messages=[turn("user", "Go"), asked, answer])

    assert prompt(assistant, result) == prompt({"tool_calls": [CHAT_CALL]}, {})


@pytest.mark.parametrize("arguments", [{}, {"arguments": None}, {"arguments": ""}], ids=str)
def test_a_call_may_have_no_arguments(wire, arguments):
    exact, loose = with_result(CHAT, "a"), with_result(CHAT, "a")
    loose[1]["tool_calls"][0]["function"] = {"name": "look", **arguments}
    assert wire.prompt(CHAT, messages=loose) == wire.prompt(CHAT, messages=exact)


def test_messages_take_calls_with_no_ids_and_input_as_text(wire):
    def prompt(call, result):
        answer = {"type": "tool_result", "content": "Rain", **result}
        history = [turn("user", "Go"), turn("assistant", [call]), turn("user", [answer])]
        return wire.prompt(MESSAGES, messages=history)

    loose = {"type": "tool_use", "name": "look", "input": FUNCTION["arguments"]}
    assert prompt(loose, {}) == prompt(USE, {"tool_use_id": "a"})


def test_a_refusal_and_every_distinct_thought_are_kept(wire):
    blocks = [THOUGHT | {"thinking": "W2"}]
    reply = turn("assistant", None, reasoning_content="W1", thinking_blocks=blocks, refusal="W3")
    assert_all_words_arrive(wire, CHAT, [turn("user", "W0"), reply, turn("user", "W9")])


@each_route
def test_half_a_surrogate_pair_becomes_a_replacement_character(wire, route):
    def prompt(half):
        thought, call = THOUGHT | {"thinking": half}, CALL | {"input": {half: half}}
        history = [turn("system", half), turn("user", [half, document(PLAIN | {"data": half})])]
        history += [turn("assistant", [thought, text(half), call])]
        return wire.prompt(route, messages=history + with_result(route, {half: [half]})[2:])

    assert prompt("a\ud83d") == prompt("a\ufffd")


@pytest.mark.parametrize("route", [CHAT, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize"])
def test_a_request_may_let_typed_control_tokens_through(wire, route):
    def size(**fields):
        typed = [turn("user", wire.engine.tokenizer.backend.eos_token)]
        reply = wire.post(route, messages=typed, **fields)
        assert "x-ignored-fields" not in reply.headers
        counted = reply.json().get("count") or reply.json().get("input_tokens")
        return counted or len(wire.engine.submitted[0].prompt)

    assert size(allow_special_tokens=True) < size(allow_special_tokens=False) == size()


def test_a_system_turn_may_ask_to_be_cleared(wire):
    note = turn("system", "W1", clear_at="next_user_message")
    history = [turn("user", "a"), note, {"role": "system", "output_config": {"effort": "low"}}]
    assert wire.prompt(MESSAGES, messages=history).count("system: ") == 1
    later = [*history, turn("assistant", "b"), turn("user", "c")]
    assert "W1" not in wire.prompt(MESSAGES, messages=later)


def test_only_the_billing_line_of_a_system_block_is_dropped(wire):
    billed = "x-anthropic-billing-header: cch=1\nBe brief."
    expected = wire.prompt(MESSAGES, system="Be brief.")
    assert wire.prompt(MESSAGES, system=billed) == expected
    assert wire.prompt(MESSAGES, system=[text(billed)]) == expected


@each_route
@pytest.mark.parametrize(
    "record",
    [
        {"type": "search_result", "source": "wiki", "title": "T", "text": "BODY"},
        {"type": "file", "file": "a.txt", "size": 3},
        {"type": "document", "source": "wiki", "text": "hello"},
        {"type": "text", "text": {"value": 1}},
    ],
)
def test_a_record_with_a_parts_type_but_not_its_shape_is_data(wire, route, record):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [record]}
    turns = [turn("user", "Go."), turn("assistant", [CALL]), turn("user", [result])]
    assert json.dumps(record) in wire.prompt(route, messages=turns)


@each_route
def test_a_field_that_a_part_of_this_type_does_not_read_is_named(wire, route):
    turns = [turn("user", [text("a") | {"title": "b", "content": "c"}])]
    assert wire.ignored(route, messages=turns) == {
        "messages.content.title",
        "messages.content.content",
    }


@pytest.mark.parametrize("stream", [False, True])
def test_chats_text_on_both_sides_of_a_call_stays_apart(wire, stream):
    wire.engine.script('One.\n<tool_call>{"name": "f", "arguments": {}}</tool_call>\nTwo.')
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = wire.site.client.chat.completions.create(
        model="m", messages=[turn("user", "a")], tools=tools, stream=stream
    )
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(part.content or "" for part in parts) == "One.\nTwo."
