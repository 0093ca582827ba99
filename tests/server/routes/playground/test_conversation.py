"""What the playground sends and keeps, through refusals, lost connections and reloads."""

import json
import socket
import threading

import pytest
from playwright.sync_api import expect

from tests.engine.helpers import wait_until
from tests.server.routes.playground.helpers import KEY, reload, say, send, shades, texts

CHAT = "**/chat/completions"
STORED = "Object.entries(sessionStorage)"


@pytest.fixture(autouse=True)
def script(engine):
    engine.script("hello")


def shown(page):
    return page.locator(".user, .turn:has(.user) .reply").all_text_contents()


def test_a_message_that_is_refused_under_a_new_draft_can_be_taken_back(page):
    held = []
    page.route(CHAT, lambda route: held.append(route))
    send(page, "refused", logit_bias='{"5": 1000}')
    page.keyboard.type("more")
    held[0].continue_()
    expect(page.locator("#error")).to_contain_text("logit_bias must be")
    expect(page.locator("#message")).to_have_value("more")
    reload(page)
    expect(page.locator(".left-out")).to_have_text("refused")
    page.get_by_role("button", name="Edit message").click()
    expect(page.locator("#message")).to_have_value("refused\n\nmore")
    expect(page.locator(".turn")).to_have_count(0)


@pytest.mark.parametrize("tokens, draft", [(0, ""), (0, "more"), (1, "")])
def test_after_escape_the_log_shows_what_later_requests_send(page, engine, tokens, draft):
    engine.script("a b", pause_at=tokens)
    send(page, "first")
    wait_until(lambda: engine.submitted)
    expect(page.locator(".token")).to_have_count(tokens)
    page.keyboard.type(draft)
    page.keyboard.press("Escape")
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#message")).to_have_value("" if tokens else draft or "first")
    expect(page.locator(".left-out")).to_have_count(1 if draft else 0)
    history = shown(page)
    assert history == (["first", "a"] if tokens else [])
    assert texts(send(page, "second")) == [*history, "second"]


def test_a_new_chat_drops_the_running_turn_for_good(page, engine):
    engine.script("hello", pause_at=0)
    send(page, "first")
    page.click("#clear")
    expect(page.locator("#send")).to_be_enabled()
    reload(page)
    expect(page.locator("#hint")).to_be_visible()
    expect(page.locator("#message")).to_have_value("")


def test_a_schema_goes_as_typed_and_what_only_holds_one_is_refused(page):
    schema = '{"type": "object", "properties": {"2": {"const": 1.0}, "1": {}, "schema": {}}}'
    page.fill("#constraint", schema)
    assert f'"structured_outputs":{{"json":{schema}}}' in say(page, "go").post_data
    for pasted, error in ('{"name": "f", "parameters": {}}', '"parameters"'), ("{", "valid JSON"):
        page.fill("#constraint", pasted)
        page.fill("#message", "again")
        page.click("#send")
        expect(page.locator("#error")).to_contain_text(error)
        expect(page.locator("#message")).to_have_value("again")


def test_a_reload_keeps_the_chat_the_draft_the_settings_and_the_key(page):
    page.fill("#system", "Be brief.")
    page.check("[name=ignore_eos]")
    page.select_option("[name=logprobs_mode]", "processed_logprobs")
    page.select_option("#constraint-kind", "regex")
    page.fill("#constraint", ".*")
    before = say(page, "first", temperature=0.3, top_p="", stop='["x"]').post_data_json
    page.fill("#message", "a draft")
    log, colours = page.text_content("#turns"), shades(page)
    reload(page)
    assert (page.text_content("#turns"), shades(page)) == (log, colours)
    page.locator(".token").first.hover()
    expect(page.locator("#alternatives h2")).to_contain_text("Processed")
    after = say(page, page.input_value("#message"))
    assert texts(after) == ["Be brief.", "first", "hello", "a draft"]
    assert after.post_data_json | {"messages": 0} == before | {"messages": 0}
    assert KEY not in json.dumps(page.context.storage_state())  # cookies and local storage


@pytest.mark.parametrize("tokens", [0, 1])
def test_a_reload_in_mid_reply_loses_no_text(page, engine, tokens):
    engine.script("a b", pause_at=tokens)
    send(page, "first")
    expect(page.locator(".token")).to_have_count(tokens)
    reload(page)
    assert "first" in page.text_content("#turns") + page.input_value("#message")
    assert shown(page) == (["first", "a"] if tokens else [])


def test_damaged_storage_is_passed_over(page):
    say(page, "first", temperature=0.3)
    page.select_option("[name=logprobs_mode]", "processed_logprobs")
    stored = {name: text for name, text in page.evaluate(STORED) if KEY not in text}
    damages = [
        lambda text: text[:-1],
        lambda text: "[null]",
        lambda text: '"a string"' if "processed" in text or "0.3" in text else "7",
        lambda text: text.replace('"top":[]', '"top":[[1,2]]') if '"top"' in text else "{}",
    ]
    for damage in damages:
        damaged = {name: damage(text) for name, text in stored.items()}
        page.evaluate("items => void Object.assign(sessionStorage, items)", damaged)
        reload(page)
        request = say(page, "second")
        assert texts(request) == ["second"]
        assert [request.post_data_json[name] for name in ("temperature", "logprobs_mode")] == [
            1,
            "raw_logprobs",
        ]


def test_short_storage_costs_probabilities_before_text_and_none_costs_only_the_reload(page, engine):
    limit = """most => {
        const set = Storage.prototype.setItem;
        Storage.prototype.setItem = function (name, text) {
            if (text.length > most) throw new DOMException("full", "QuotaExceededError");
            set.call(this, name, text);
        };
    }"""
    page.evaluate(limit, 2000)
    for message, reply in ("first", "x" * 100), ("second", "y"):
        engine.script(reply)
        say(page, message)
    reload(page)
    assert shown(page) == ["first", "x" * 100, "second", "y"]
    assert page.locator(".token").all_text_contents() == ["y", ""]
    page.evaluate(limit, 0)
    assert len(texts(say(page, "third"))) == 5
    expect(page.locator("#notice")).to_contain_text("cannot be kept")


def test_another_model_keeps_the_chat_but_not_the_token_ids(page):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "old"}]}), times=1)
    say(page, "first")
    page.reload()
    expect(page.locator("#model")).to_have_text("old")
    send(page, "second", logit_bias='{"5": 1}', seed=4)
    expect(page.locator("#error")).to_contain_text("old")  # the server has no such model
    request = say(page, "second")
    expect(page.locator("#notice")).to_contain_text("cleared: logit_bias")
    assert texts(request) == ["first", "hello", "second"]
    assert [request.post_data_json.get(name) for name in ("logit_bias", "seed")] == [None, 4]


def test_curl_says_which_request_it_is(page):
    def copied(label):
        page.click("#copy")
        expect(page.locator("#curl-label")).to_contain_text(label)
        expect(page.locator("#copied")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    sent = say(page, "first", temperature=0.25).post_data
    assert sent in copied("The last request")
    expect(page.locator("#curl-label")).not_to_contain_text("changed")
    page.fill("[name=temperature]", "0.75")
    expect(page.locator("#curl")).to_be_hidden()
    assert sent in copied("The last request, as it was sent. The settings have changed")
    page.fill("#message", "second")
    command = copied("The next request")
    assert say(page, "second").post_data in command


def test_a_wrong_key_is_named_and_the_message_waits_for_the_right_one(page):
    for key, error in ("guess", "API key is wrong"), ("ключ", "not ASCII"):
        page.fill("#key", key)
        page.fill("#message", "first")
        page.click("#send")
        expect(page.locator("#error")).to_contain_text(error)
        expect(page.locator("#message")).to_have_value("first")
    page.fill("#key", KEY)
    assert say(page, "first").headers["authorization"] == f"Bearer {KEY}"
    expect(page.locator("#error")).to_be_hidden()


def test_a_failed_connection_gives_its_cause_and_keeps_the_message(page, site):
    def fails(cause):
        send(page, "first")
        expect(page.locator("#error")).to_contain_text(cause)
        expect(page.locator("#message")).to_have_value("first")

    page.route(CHAT, lambda route: route.abort("connectionrefused"), times=1)
    fails(f"No connection to the server at {site.url.removeprefix('http://')}")
    page.route(CHAT, lambda route: route.fulfill(status=502, body="<html>"), times=1)
    fails("502 Bad Gateway")
    page.context.set_offline(True)
    fails("offline")


def test_a_connection_lost_in_mid_reply_keeps_the_text_so_far(page):
    frame = 'data: {"choices": [{"delta": {"content": "so far"}}]}\n\n'
    head = "HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\n"  # more than will come
    seen = threading.Event()

    def answer():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall((head + frame).encode())
            seen.wait(30)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        threading.Thread(target=answer, daemon=True).start()
        page.route(CHAT, lambda route: route.continue_(url=url))
        send(page, "first")
        expect(page.locator(".reply")).to_have_text("so far")
        seen.set()
        expect(page.locator("#error")).to_contain_text("lost before the reply ended")
    assert shown(page) == ["first", "so far"]
