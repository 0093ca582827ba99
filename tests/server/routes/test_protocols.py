"""What the protocols must agree on, and what each has of its own."""

import json
import shutil

import anthropic
import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from tests.server.hosted import hosting
from tests.server.protocols import PROTOCOLS, user
from tests.server.scripted import ScriptedEngine
from tokenloom.server.http.errors import ApiError
from tokenloom.server.routes.openai.responses import store

WORDS = {"allowed_token_ids": list(range(261, 340)), "ignore_eos": True}
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)


class Verdict(pydantic.BaseModel):
    good: bool


def test_one_greedy_turn_is_the_same_on_every_protocol_streamed_or_not(server, piece_reference):
    history = [*user("one"), {"role": "assistant", "content": "two"}, *user("three")]
    first, *others = (
        protocol.ask(server, history, system="ten", limit=12, stream=stream, ignore_eos=True)
        for protocol in PROTOCOLS.values()
        for stream in (False, True)
    )
    prompt = piece_reference.chat_ids([{"role": "system", "content": "ten"}, *history])
    assert first.prompt_ids == prompt
    others[0].token_ids = first.token_ids  # chat's stream helper does not gather them
    assert others == [first] * 5
    generated = server.http.post(
        "/generate",
        json={"input_ids": prompt, "temperature": 0, "max_tokens": 12, "ignore_eos": True},
    )
    assert (generated.json()["output_ids"], generated.json()["text"]) == (
        first.token_ids,
        first.text,
    )
    tokenized = server.http.post(
        "/tokenize", json={"messages": [{"role": "system", "content": "ten"}, *history]}
    )
    assert (tokenized.json()["tokens"], tokenized.json()["count"]) == (prompt, len(prompt))
    counted = server.anthropic.messages.count_tokens(model="m", system="ten", messages=history)
    assert [model.id for model in server.anthropic.models.list()] == ["m", "alias"]
    assert counted.input_tokens == len(prompt)


@each_protocol
def test_each_turn_of_a_conversation_hits_the_prefix_cache(server, protocol):
    history, before = [], 0
    for text in "one", "two", "three":
        history += user(f"{text} {type(protocol).__name__}")
        answer = protocol.ask(server, history, limit=6, **WORDS)
        assert answer.cached >= before // 4 * 4
        history, before = history + answer.history, len(answer.prompt_ids)


@each_protocol
def test_a_failure_in_mid_stream_raises_in_the_sdk(server, protocol):
    stuck = {"schema": {"const": "ab"}, "allowed_token_ids": [5 + ord('"')]}
    with pytest.raises((openai.APIError, anthropic.APIError), match="no token is left"):
        protocol.ask(server, user("a"), stream=True, **stuck)


def test_the_sdks_parse_helpers(server):
    assert isinstance(
        server.client.responses.parse(model="m", input="a", text_format=Verdict).output_parsed,
        Verdict,
    )
    reply = server.anthropic.messages.parse(
        model="m", messages=user("a"), max_tokens=99, output_format=Verdict
    )
    assert isinstance(reply.parsed_output, Verdict)


def test_responses_go_on_from_a_stored_one(server, piece_reference):
    def create(**arguments):
        extra = WORDS | {"return_token_ids": True}
        return server.client.responses.create(
            model="m", max_output_tokens=5, extra_body=extra, **arguments
        )

    first = list(create(input="one", instructions="ten", metadata={"a": "b"}, stream=True))[
        -1
    ].response
    assert server.client.responses.retrieve(first.id) == first
    second = create(input="two", previous_response_id=first.id)
    server.client.responses.delete(first.id)
    third = create(input="three", previous_response_id=second.id, store=False)
    said = [[{"role": "assistant", "content": reply.output_text}] for reply in (first, second)]
    assert third.prompt_token_ids == piece_reference.chat_ids(
        user("one") + said[0] + user("two") + said[1] + user("three")
    )
    assert third.usage.input_tokens_details.cached_tokens >= second.usage.input_tokens - 4
    for gone in first, third:
        with pytest.raises(openai.NotFoundError):
            server.client.responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            create(input="a", previous_response_id=gone.id)


@pytest.mark.parametrize(("limit", "value"), [("MOST_RESPONSES", 2), ("MOST_CHARACTERS", 25)])
def test_the_store_drops_the_least_recently_used(monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    kept = store.ResponseStore()
    for key in "abc":
        kept.put(key, key * 10, ())
        assert kept.get("a", "id").body == "a" * 10
    with pytest.raises(ApiError, match="not stored"):
        kept.get("b", "id")


def test_responses_logprobs_equal_chats(server):
    common = {"model": "m", "temperature": 0, "top_logprobs": 2, "extra_body": WORDS}
    chat = server.client.chat.completions.create(
        messages=user("a"), max_tokens=6, logprobs=True, **common
    )
    common |= {"input": "a", "max_output_tokens": 6, "include": ["message.output_text.logprobs"]}
    whole = server.client.responses.create(**common).output[0].content[0].logprobs
    events = server.client.responses.create(stream=True, **common)
    streamed = [
        entry
        for event in events
        if event.type == "response.output_text.delta"
        for entry in event.logprobs
    ]
    for entries in whole, streamed:
        for entry, expected in zip(entries, chat.choices[0].logprobs.content, strict=True):
            assert (entry.token, len(entry.top_logprobs)) == (expected.token, 2)
            assert entry.logprob == pytest.approx(expected.logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ("responses", {"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": "a" * 2000}, "input"),
        ("responses", {"max_output_tokens": 9999}, "max_output_tokens"),
        ("responses", {"background": True}, "background"),
        ("responses", {"max_tokens": 1}, "max_tokens"),
        (
            "responses",
            {"tools": [{"type": "function", "name": "a", "parameters": {"a": float("nan")}}]},
            "NaN",
        ),
        ("messages", {"stop": "a"}, "stop"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": {"enum": []}}}},
            "text.format",
        ),
        ("messages", {"tools": [{"description": "No name."}]}, "tools[0]"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0]",
        ),
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"stop_sequences": [""]}, "stop_sequences"),
        ("messages", {"top_p": 2}, "top_p"),
        ("messages", {"messages": user("a" * 2000)}, "messages"),
    ],
)
def test_bad_input_is_a_400_in_the_protocols_own_shape(server, route, fields, named):
    body = {"input": "a"} if route == "responses" else {"messages": user("a"), "max_tokens": 5}
    reply = server.http.post(
        f"/v1/{route}",
        content=json.dumps(body | fields | {"stream": True}),
        headers={"content-type": "application/json"},
    )
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in reply.json()["error"]["message"]
    assert reply.json().get("type") == {"messages": "error"}.get(route)


def message(server, messages=None, **arguments):
    arguments = {
        "max_tokens": 12,
        "extra_body": WORDS | {"seed": 0, "return_token_ids": True},
    } | arguments
    return server.anthropic.beta.messages.create(
        model="m", messages=messages or user("a"), **arguments
    )


def test_messages_report_the_stop_sequence(server):
    text = message(server).content[0].text
    reply = message(server, stop_sequences=[text[6:12]])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        text[:6],
        "stop_sequence",
        text[6:12],
    )


def test_messages_continue_a_prefilled_turn(server, piece_reference):
    history = [*user("one"), {"role": "assistant", "content": "two"}]
    expected = piece_reference.chat_ids(
        history, add_generation_prompt=False, continue_final_message=True
    )
    assert message(server, history).prompt_token_ids == expected


def test_messages_as_a_coding_agent_sends_them(server, piece_reference):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=123"}]
    system += [{"type": "text", "text": "ten", "cache_control": {"type": "ephemeral"}}]
    history = [*user("one"), {"role": "system", "content": "two"}, *user("three")]
    reply = message(server, history, system=system, max_tokens=64_000, metadata={"user_id": "a"})
    assert reply.prompt_token_ids == piece_reference.chat_ids(
        [{"role": "system", "content": "ten"}, *history]
    )
    assert reply.stop_reason == "model_context_window_exceeded"
    assert len(reply.prompt_token_ids) + reply.usage.output_tokens == 512


def test_every_frame_of_messages_names_its_event(server):
    reply = server.http.post(
        "/v1/messages", json={"messages": user("a"), "max_tokens": 3, "stream": True}
    )
    for frame in reply.text.strip().split("\n\n"):
        event, data = frame.split("\n")
        assert event == f"event: {json.loads(data.removeprefix('data: '))['type']}"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.create(model="other", messages=user("a"), max_tokens=1)


def test_chat_routes_on_a_model_with_no_template_point_to_the_flag(piece_model, tmp_path):
    folder = shutil.copytree(piece_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with hosting(folder, folder, scripted=ScriptedEngine(folder)) as bare:
        for protocol in PROTOCOLS.values():
            with pytest.raises(
                (openai.BadRequestError, anthropic.BadRequestError), match="--chat-template"
            ):
                protocol.ask(bare, user("a"))


def generate(server, **body):
    reply = server.http.post("/generate", json=body)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        *frames, done = reply.text.strip().split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(frame.removeprefix("data: ")) for frame in frames]
    return reply.json()


def test_generate_in_both_forms_gives_the_models_logprobs(server, piece_reference):
    ids, options = (
        piece_reference.tokenizer.encode("one two"),
        {"temperature": 0.7, "ignore_eos": True},
    )
    flat = generate(server, prompt="one two", return_logprob=True, seed=1, **options)
    nested = generate(
        server,
        **{"input_ids": ids, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2},
        sampling_params=options | {"sampling_seed": 1, "max_new_tokens": 128},
    )
    output, rows = flat["output_ids"], piece_reference.logprobs(ids + flat["output_ids"])
    assert (nested["output_ids"], nested["text"], len(output)) == (output, flat["text"], 128)
    assert flat["meta_info"]["finish_reason"] == {"type": "length"}
    assert (flat["meta_info"]["prompt_tokens"], flat["meta_info"]["completion_tokens"]) == (
        len(ids),
        128,
    )
    expected = [[row[token], token] for row, token in zip(rows, ids[1:] + output, strict=False)]
    np.testing.assert_allclose(
        flat["meta_info"]["output_token_logprobs"], expected[-128:], atol=2e-3
    )
    meta = nested["meta_info"]
    first, *triples = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert first == [None, ids[0], None]
    np.testing.assert_allclose([[value, token] for value, token, _ in triples], expected, atol=2e-3)
    assert [top[0][1] for top in meta["output_top_logprobs"]] == rows[-129:-1].argmax(
        axis=-1
    ).tolist()


def test_a_nested_stream_scores_its_prompt_in_the_first_and_last_chunks_only(server):
    body = {"text": "one two", "return_logprob": True, "logprob_start_len": 0}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 300, "ignore_eos": True}
    first, *between, last = (
        chunk["meta_info"].get("input_token_logprobs")
        for chunk in generate(server, stream=True, **body)
    )
    assert first == last == generate(server, **body)["meta_info"]["input_token_logprobs"]
    assert set(between) == {None}


def test_generate_streams_what_is_new_in_the_flat_form_and_all_so_far_in_the_nested(server):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True}
    whole = generate(server, prompt="a", **options)
    chunks = generate(server, prompt="a", stream=True, **options)
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [token for chunk in chunks for token in chunk["output_ids"]] == whole["output_ids"]
    chunks = generate(server, text="a", stream=True, sampling_params=options)
    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert chunks[-1]["output_ids"] == whole["output_ids"]


def test_generate_takes_lists_and_constraints(server):
    results = generate(server, text=["a", "b"], sampling_params={"n": 2, "regex": "yes"})
    assert [(result["index"], result["text"]) for result in results] == [
        (i, "yes") for i in range(4)
    ]
    assert generate(server, prompt="a", guided_choice=["no"])["text"] == "no"


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("generate", {}, "prompt"),
        ("generate", {"input_ids": [-1]}, "input_ids"),
        ("generate", {"text": "a", "image_data": "a"}, "image_data"),
        (
            "generate",
            {"text": "a", "sampling_params": {"max_new_tokens": -2}},
            "sampling_params.max_new_tokens",
        ),
        (
            "generate",
            {"text": "a", "top_k": 1, "sampling_params": {"top_k": 2}},
            "sampling_params.top_k",
        ),
        ("tokenize", {}, "prompt"),
        ("detokenize", {"tokens": [10**6]}, "tokens"),
    ],
)
def test_the_token_routes_refuse_bad_input_by_name(server, route, body, field):
    reply = server.http.post(f"/{route}", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_tokenize_and_detokenize_are_the_tokenizers(server, piece_reference):
    text, tokenizer = "the fox 語" * 200, piece_reference.tokenizer
    ids = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert ids == tokenizer.encode(text)
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {
        "prompt": tokenizer.decode(ids)
    }


def test_the_openapi_schema_describes_every_field_and_promises_no_422(server):
    assert server.http.get("/docs").status_code == 200
    document = server.http.get("/openapi.json").json()
    fields = {
        f"{name}.{key}": field.get("description")
        for name, schema in document["components"]["schemas"].items()
        for key, field in schema["properties"].items()
    }
    assert "ResponsesBody.min_p" in fields
    assert [name for name, description in fields.items() if not description] == []
    for path in (
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/generate",
    ):
        replies = document["paths"][path]["post"]["responses"]
        assert ("400" in replies, "422" in replies) == (True, False)
        assert "text/event-stream" in replies["200"]["content"]


def closed(schema):
    """The schema, refusing any property that it does not describe."""
    if isinstance(schema, list):
        return [*map(closed, schema)]
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | extra


SHORT = {"max_tokens": 60, "return_token_ids": True}
FUNCTION = {"name": "f", "parameters": {"properties": {}}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "logprobs": 1, "prompt_logprobs": 1} | SHORT),
        ("/v1/chat/completions", {"messages": user("a"), "prompt_logprobs": 0} | SHORT),
        (
            "/v1/chat/completions",
            {
                "messages": user("a"),
                "tools": [{"type": "function", "function": FUNCTION}],
                "tool_choice": "required",
            },
        ),
        ("/v1/responses", {"input": "a", "max_output_tokens": 9, "return_token_ids": True}),
        (
            "/v1/responses",
            {"input": "a", "tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
        ),
        ("/v1/messages", {"messages": user("a")} | SHORT),
        ("/v1/messages/count_tokens", {"messages": user("a")}),
        (
            "/generate",
            {"text": ["a"], "return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0},
        ),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_replies_hold_what_the_openapi_schema_says_and_no_more(server, path, body):
    described = server.http.get("/openapi.json").json()["paths"][path]["post"]["responses"]["200"]
    schema = described["content"]["application/json"]["schema"]
    assert schema
    jsonschema.validate(server.http.post(path, json=body).json(), closed(schema))
