"""Requests of the kinds in public bug reports, against a real engine."""

import json

import jsonschema
import pytest

from tests.server.protocols import PROTOCOLS, user

CHAT = "/v1/chat/completions"


def chat(server, **fields):
    reply = server.http.post(CHAT, json={"messages": user("a"), "temperature": 0} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def holding(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_top_p_of_zero_gives_the_greedy_tokens(server, protocol):
    def tokens(**options):
        return protocol.ask(server, user("a"), limit=8, ignore_eos=True, **options).token_ids

    assert tokens(top_p=0, temperature=5) == tokens(temperature=0) != tokens(temperature=5, seed=1)


def test_no_limit_passes_the_default_of_legacy_completions(server):
    body = {"prompt": [5] * 480, "max_tokens": -1, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("stream", [False, True])
def test_messages_with_no_tokens_warm_the_cache(server, stream):
    arguments = {"model": "m", "messages": user(f"{stream} " + "one two " * 30), "max_tokens": 0}
    if stream:
        with server.anthropic.messages.stream(**arguments) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**arguments)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    again = server.anthropic.messages.create(**arguments | {"max_tokens": 1})
    assert again.usage.cache_read_input_tokens > reply.usage.cache_read_input_tokens


def test_json_object_obeys_its_schema(server):
    schema = holding(done={"type": "boolean"})
    choice = chat(server, response_format={"type": "json_object", "schema": schema})
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize(
    "parameters",
    [
        holding(word={"type": "string", "pattern": r"^\p{Lu}\p{N}$"}),
        holding(flag={"type": "boolean"}) | {"required": None},
        holding(inner=holding(side={"$ref": "#/$defs/Side"}) | {"$defs": {"Side": {"enum": [1]}}}),
        holding(tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True}),
    ],
    ids=["unicode-class", "null-required", "inner-defs", "set"],
)
def test_a_tool_with_a_real_programs_schema_can_be_called(server, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    choice = chat(server, tools=tools, tool_choice="required", max_tokens=70)
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "f"


def test_auto_tools_are_offered_to_a_model_whose_template_has_none(server):
    tools = [{"type": "function", "function": {"name": "sundial"}}]
    body = {"messages": user("a"), "tools": tools, "max_tokens": 1, "return_token_ids": True}
    tokens = server.http.post(CHAT, json=body).json()["prompt_token_ids"]
    assert "sundial" in server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
