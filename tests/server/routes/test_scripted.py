"""The protocols against a scripted engine client: what they send it, and make of its outputs."""

import json

import anthropic
import openai
import pytest

from tests.engine.helpers import wait_until
from tests.server.hosted import hosting
from tests.server.protocols import PROTOCOLS, user
from tests.server.routes.test_tools import CITY, TEMPLATE, WEATHER
from tests.server.scripted import CACHED_TOKENS, ScriptedEngine
from tokenloom.engine import GenerationError
from tokenloom.sampling.params import OPTIONS

TEXT = "the quick brown fox jumps over the lazy dog"
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
each_output_size = pytest.mark.parametrize("size", [1, 3, 1000])


@pytest.fixture(scope="module")
def engine(byte_model):
    return ScriptedEngine(byte_model, TEMPLATE)


@pytest.fixture(scope="module")
def site(engine, tmp_path_factory):
    with hosting("m", tmp_path_factory.mktemp("scripted"), scripted=engine) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@each_output_size
@streamed_or_not
@each_protocol
def test_a_turn_is_the_same_however_its_tokens_are_grouped(engine, site, protocol, stream, size):
    call = {"name": "weather", "arguments": {"city": "Rome"}}
    engine.script(f"<think>Hm.</think>Sure.<tool_call>{json.dumps(call)}</tool_call>", size)
    answer = protocol.ask(site, user("a"), tools=[WEATHER], stream=stream)
    assert (answer.reasoning, answer.text, answer.ending) == ("Hm.", "Sure.", "tools")
    assert answer.parsed_calls == [("weather", {"city": "Rome"})]
    assert (len(answer.token_ids), answer.cached) == (len(engine.token_ids), CACHED_TOKENS)
    assert engine.aborted == []


@each_output_size
def test_a_completion_streams_a_chunk_and_a_logprob_for_each_token(engine, site, size):
    engine.script(TEXT, size)
    chunks = site.lenient.completions.create(
        model="m", prompt=["a", "b"], n=2, logprobs=0, max_tokens=7, stream=True
    )
    choices = [chunk.choices[0] for chunk in chunks]
    for index in range(4):
        own = [choice for choice in choices if choice.index == index]
        assert "".join(c.text for c in own) == engine.tokenizer.decode(engine.token_ids[:7])
        assert [c.logprobs.token_logprobs for c in own] == [[-i] for i in range(7)]
        assert [c.finish_reason for c in own] == [None] * 6 + ["length"]


@each_output_size
def test_generate_streams_every_token_once(engine, site, size):
    engine.script(TEXT, size)
    lines = site.http.post("/generate", json={"prompt": "a", "stream": True}).text.split("data: ")
    chunks = [json.loads(line) for line in lines[1:-1]]
    assert [token for chunk in chunks for token in chunk["output_ids"]] == engine.token_ids
    assert chunks[-1]["meta_info"]["completion_tokens"] == len(engine.token_ids)


@streamed_or_not
@each_protocol
def test_an_engines_error_reaches_the_sdk(engine, site, protocol, stream):
    engine.script(TEXT, 3, ending=GenerationError("it went wrong"))
    with pytest.raises((openai.APIError, anthropic.APIError), match="it went wrong"):
        protocol.ask(site, user("a"), stream=stream)


def test_a_hang_up_aborts_every_unfinished_request_by_its_id(engine, site):
    engine.script(TEXT, ending=None)
    body = {"prompt": ["a", "b"], "max_tokens": 99, "stream": True}
    with site.lenient.completions.create(model="m", **body) as chunks:
        next(chunks)
        assert engine.aborted == []
    wait_until(lambda: engine.aborted)
    assert engine.aborted == [request.id for request in engine.submitted]
    assert len(set(engine.aborted)) == 2


@each_protocol
def test_every_option_that_may_have_a_server_default_reaches_the_engine(engine, site, protocol):
    loops = {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 3}
    by_type = {float: 0.5, int: 7, bool: True}
    options = {
        name: by_type.get(declared.type.json_type, loops)
        for name, declared in OPTIONS.items()
        if declared.configurable
    }
    engine.script(TEXT)
    protocol.ask(site, user("a"), schema=CITY, **options)
    (request,) = engine.submitted
    assert vars(request.params).items() >= options.items()
    assert json.loads(request.params.structured_outputs["json"]) == CITY
    assert request.grammar.text == "unused"


@pytest.mark.parametrize(
    ("route", "body", "param", "message"),
    [
        ("/v1/completions", {"prompt": ["a", ""]}, "prompt", "prompt[1] is empty"),
        ("/generate", {"text": ["", "a"]}, "text", "text[0] is empty"),
        (
            "/v1/completions",
            {"prompt": [[1], [1] * 2040], "max_tokens": 9},
            "max_tokens",
            "prompt[1] (2,040 tokens) plus max_tokens (9) exceeds",
        ),
        (
            "/generate",
            {"text": "a", "sampling_params": {"repetition_detection": {"min_count": -1}}},
            "sampling_params.repetition_detection.min_count",
            "sampling_params.repetition_detection.min_count must be",
        ),
        (
            "/generate",
            {"text": "a", "sampling_params": {"allowed_token_ids": [5], "logit_bias": {5: -100}}},
            "sampling_params.allowed_token_ids",
            "no token is left to draw: all are ruled out by sampling_params.allowed_token_ids,",
        ),
    ],
)
def test_an_error_names_its_field_as_the_route_spells_it(engine, site, route, body, param, message):
    engine.script(TEXT)
    error = site.http.post(route, json=body).json()["error"]
    assert (error["param"], error["message"][: len(message)]) == (param, message)
    assert engine.submitted == []


@each_protocol
def test_a_stream_interval_joins_tokens_and_changes_no_reply(byte_model, tmp_path, protocol):
    engine = ScriptedEngine(byte_model, TEMPLATE)
    call = json.dumps({"name": "weather", "arguments": {"city": "Rome"}})
    engine.script(f"<think>{TEXT}</think>{TEXT}<tool_call>{call}</tool_call>")
    with hosting("m", tmp_path, "--stream-interval=16", scripted=engine) as site:
        answer = protocol.ask(site, user("a"), tools=[WEATHER], stream=True)
        body = {"prompt": "a", "max_tokens": 99, "stream": True}
        chunks = site.http.post("/v1/completions", json=body).text.count("data: {")
    assert (answer.reasoning, answer.text, answer.ending) == (TEXT, TEXT, "tools")
    assert answer.parsed_calls == [("weather", {"city": "Rome"})]
    assert chunks <= 2 + len(engine.token_ids) / 16


def test_a_long_whole_reply_is_complete_and_one_past_the_limit_says_to_stream(
    engine, site, monkeypatch
):
    engine.script(text := TEXT * 70, 100)
    body = {"messages": user("a"), "n": 9, "logprobs": True}
    for choice in site.client.chat.completions.create(model="m", **body).choices:
        assert choice.message.content == text
        logprobs = [-each.logprob for each in choice.logprobs.content]
        assert logprobs == list(range(len(engine.token_ids)))
    monkeypatch.setattr("tokenloom.server.http.limits.MAX_REPLY_ENTRIES", len(engine.token_ids))
    with pytest.raises(openai.BadRequestError, match="set stream"):
        site.client.chat.completions.create(model="m", **body)


def test_the_sdk_rebuilds_choices_that_start_in_any_order(engine, site, monkeypatch):
    engine.script(TEXT)
    reply = engine._reply
    monkeypatch.setattr(engine, "_reply", lambda request, choice: reply(request, 2 - choice))
    with site.lenient.chat.completions.stream(model="m", messages=user("a"), n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(each.index, each.message.content) for each in choices] == [*enumerate([TEXT] * 3)]
