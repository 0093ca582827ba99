"""Errors that clients can read, and what the operator sees of them."""

import re

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.hosted import hosting
from tests.server.scripted import ScriptedEngine
from tokenloom.server.app import refusals

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
PROMPT_FIELDS = {CHAT: "messages", "/v1/completions": "prompt", "/v1/responses": "input"}
PROMPT_FIELDS |= {"/generate": "prompt"}
SECRET = "hunter_two"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [3000, 300_000])
@pytest.mark.parametrize("route", PROMPT_FIELDS)
def test_a_full_context_has_openais_code_and_sentence(wire, route, words, stream):
    text, field = "7 " * words, PROMPT_FIELDS[route]
    reply = wire.post(route, stream=stream, **{field: user(text) if route == CHAT else text})
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["param"] == field
    assert "This model's maximum context length is 2048 tokens" in error["message"]


def test_a_reply_that_cannot_fit_is_a_full_context_too(wire):
    size = len(wire.request(CHAT, messages=user("a")).prompt)
    with pytest.raises(openai.BadRequestError) as refusal:
        wire.site.client.chat.completions.create(model="m", messages=user("a"), max_tokens=2048)
    assert refusal.value.code == "context_length_exceeded"
    assert f"{size + 2048} tokens ({size} in the messages, 2048 in the" in refusal.value.message
    assert wire.post(CHAT, temperature=-1).json()["error"]["code"] is None


@pytest.mark.parametrize("over", [0, 1, 1500])
def test_a_full_context_has_anthropics_opening_words(wire, over):
    def count(text):
        return wire.post(f"{MESSAGES}/count_tokens", messages=user(text)).json()["input_tokens"]

    text = "\x01" * (2048 + over - count(""))
    assert count(text) == 2048 + over
    with pytest.raises(anthropic.BadRequestError) as refusal:
        wire.site.anthropic.messages.create(model="m", messages=user(text), max_tokens=64)
    error = refusal.value.body["error"]
    assert error["type"] == "invalid_request_error"
    found = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    assert (int(found[1]), int(found[2])) == (2048 + over, 2048 if over else 2047)


@pytest.fixture
def locked(byte_model, tmp_path):
    flags = "--api-key", "key", "--max-body-bytes", "9999"
    with hosting("m", tmp_path, *flags, scripted=ScriptedEngine(byte_model)) as site:
        site.http.headers["authorization"] = "Bearer key"
        yield site


def counts(site):
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    samples = [s for f in families for s in f.samples if s.name == "tokenloom:refusals_total"]
    return {(s.labels["route"], s.labels["status"]): s.value for s in samples}


def test_refusals_are_counted_by_route_and_status_and_logged_without_text(locked):
    post, good = locked.http.post, {"messages": user(SECRET)}
    assert post(CHAT, json=good).status_code == 200
    assert counts(locked) == {}
    for index in range(20):
        post(CHAT, json=good | {"logit_bias": {SECRET: SECRET}})
        locked.http.get(f"/{SECRET}/{index}")
        locked.http.get(f"/v1/responses/{SECRET}{index}")
    post(CHAT, json=good | {"model": SECRET})
    post(MESSAGES, json={"messages": user([{"type": SECRET}]), "max_tokens": 1})
    post(MESSAGES, json=good, headers={"authorization": SECRET})
    post("/generate", json={"prompt": SECRET * 1000})
    post("/tokenize", content=SECRET)
    locked.http.get(CHAT)
    assert counts(locked) == {
        (CHAT, "400"): 20,
        ("other", "404"): 20,
        ("/v1/responses/{response_id}", "404"): 20,
        (CHAT, "404"): 1,
        (MESSAGES, "400"): 1,
        (MESSAGES, "401"): 1,
        ("/generate", "413"): 1,
        ("/tokenize", "400"): 1,
        (CHAT, "405"): 1,
    }
    log = locked.log.read_text()
    assert f"route {CHAT}, status 400, field logit_bias" in log
    assert SECRET not in log


def test_every_route_has_a_label_of_its_own(locked):
    routes = locked.http.get("/openapi.json").json()["paths"]
    for route in routes:
        locked.http.post(re.sub(r"{\w+}", "a", route), headers={"authorization": "wrong"})
    assert counts(locked) == {(route, "401"): 1 for route in routes}


def test_the_log_has_one_line_an_interval_for_each_route_and_status(locked, monkeypatch):
    def lines_after(requests, seconds):
        monkeypatch.setattr(refusals, "monotonic", lambda: seconds)
        for _ in range(requests):
            locked.http.post(CHAT, json={})
        return re.findall(r"Refused a request.*\((\d+) so far", locked.log.read_text())

    assert lines_after(5, 0) == lines_after(5, refusals.LOG_INTERVAL_SECONDS - 1) == ["1"]
    assert lines_after(5, refusals.LOG_INTERVAL_SECONDS) == ["1", "11"]
