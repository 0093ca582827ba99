import hashlib
import json
import re
import struct

import anthropic
import openai
import pytest

from tests.engine.helpers import run_in_process, slow
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS, serving
from tokenloom.engine.scheduler.page_pool import page_hash, root_hash
from tokenloom.server.config import ServerConfig
from tokenloom.server.launch import serve

KEY, ORIGIN = "the-right-key", "https://app.example"
PRIVATE = "my-private-words"
TEMPLATE = "{{ raise_exception(messages[0].content) if messages[0].name }}{{ messages[0].content }}"
ASK = {"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": PRIVATE}]}


@pytest.fixture(scope="module", params=[hosting, slow(serving)], ids=["thread", "process"])
def locked(request, piece_model, tmp_path_factory):
    flags = *SMALL_FLAGS, "--allowed-origins", ORIGIN, "--chat-template", TEMPLATE
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_API_KEY", KEY)
        with request.param(piece_model, tmp_path_factory.mktemp("locked"), *flags) as running:
            patch.undo()
            yield running
            assert not re.search(f"{KEY}|{PRIVATE}", running.log.read_text())


def test_the_key_covers_every_route_but_health_metrics_and_static_pages(locked):
    paths = locked.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [
        ("get", "/health/../v1/models"),
        ("get", "//v1/models"),
        ("get", "/v1/models/health"),
    ]
    for path in "/health", "/metrics", "/", "/playground/a":  # a body would take memory
        assert locked.http.post(path, json={}).status_code == 401
    opened = {p for method, p in routes if locked.http.request(method, p).status_code != 401}
    assert opened == {"/health", "/metrics"}
    assert len(routes) > 15


def test_both_sdks_send_the_key_their_own_way(locked):
    assert locked.client.with_options(api_key=KEY).chat.completions.create(**ASK).choices
    assert locked.anthropic.with_options(api_key=KEY).messages.create(**ASK).usage.output_tokens
    with pytest.raises(openai.AuthenticationError, match="API key"):
        locked.client.with_options(api_key=KEY[:-1]).chat.completions.create(**ASK)
    with pytest.raises(anthropic.AuthenticationError, match="API key"):
        locked.anthropic.with_options(api_key=KEY + "x").messages.create(**ASK)


@pytest.mark.parametrize("value", ["Bearer", f"Basic {KEY}", KEY, "Bearer é".encode()])
def test_an_odd_authorization_is_a_401(locked, value):
    assert locked.http.get("/v1/models", headers={"authorization": value}).status_code == 401


def test_an_empty_key_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_API_KEY", "")
    with pytest.raises(SystemExit, match="is empty"):
        run_in_process("serve", "model")


@pytest.mark.parametrize(
    ("flags", "warns"),
    [({}, False), ({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_key": [KEY]}, False)],
)
def test_a_wide_bind_without_a_key_is_warned_of(flags, warns, caplog):
    with serve._bind(ServerConfig(port=0, **flags)) as never_listening:
        assert never_listening.getsockname()[0] == flags.get("host", "127.0.0.1")
    assert ("--api-key" in caplog.text) == warns


def test_cors_is_off_unless_asked_for(server, locked):
    def allowed(target, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        reply = target.http.options("/v1/completions", headers=headers)
        return reply.headers.get("access-control-allow-origin")

    assert allowed(locked, ORIGIN) == ORIGIN
    assert allowed(locked, "https://other.example") is allowed(server, ORIGIN) is None


def test_a_template_that_raises_fails_one_request_and_logs_no_prompt(locked):
    client = locked.client.with_options(api_key=KEY).chat.completions
    with pytest.raises(openai.BadRequestError, match="chat template"):
        client.create(**ASK | {"messages": [ASK["messages"][0] | {"name": "x"}]})
    assert client.create(**ASK).choices


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_salt_keeps_prefixes_apart(server, path):
    turns = [{"role": "user", "content": f"{path} one two three four five six"}]
    body = {"input": turns, "max_output_tokens": 1}
    if "responses" not in path:
        body = {"model": "m", "messages": turns, "max_tokens": 1}

    def hits(salt):
        before = server.metric("vllm:prefix_cache_hits_total")
        server.http.post(path, json=body | {"cache_salt": salt}).raise_for_status()
        return server.metric("vllm:prefix_cache_hits_total") > before

    salts = f"a{path}", f"b{path}", f"a{path}", None, None, f"b{path}"
    server.http.post(path, json=body).raise_for_status()
    assert list(map(hits, salts)) == [False, False, True, True, True, True]


def test_no_salt_or_prefix_can_pass_for_another():
    root, tokens = root_hash(None, False), [1, 2]
    first = page_hash(root, tokens)
    assert first == hashlib.sha256(root + struct.pack("=2i", *tokens)).digest()
    # Python's own hash is equal for -1 and -2, and a sum or an XOR for any order.
    others = [page_hash(root, page) for page in ([2, 1], [1, -1], [1, -2], [1, 2, 0])]
    others += [page_hash(first, tokens), page_hash(root_hash("a", False), tokens)]
    others += [root_hash(first.hex(), False), root_hash(None, True)]
    assert len({first, *others}) == 1 + len(others)


def test_every_reply_has_an_id_and_a_safe_one_is_echoed(server):
    def id_for(path, **headers):
        return server.http.get(path, headers=headers).headers["x-request-id"]

    assert len({id_for("/health"), id_for("/health"), id_for("/missing")}) == 3
    assert id_for("/v1/models", **{"x-request-id": "trace-1.2"}) == "trace-1.2"
    assert id_for("/v1/models", **{"x-request-id": "a] b"}).startswith("req_")
    assert server.anthropic.messages.create(**ASK)._request_id.startswith("req_")


def test_text_cannot_forge_a_frame_a_header_or_a_log_line(server):
    forged = "\r\n\r\ndata: [DONE]\n\nx-forged: 1\u2028\x1b[2K"
    body = {"prompt": forged, "echo": True, "stream": True, "max_tokens": 1, forged: 1}
    reply = server.http.post("/v1/completions", json=body)
    *frames, done = filter(None, reply.text.splitlines())
    assert json.loads(frames[0].removeprefix("data: "))["choices"][0]["text"].startswith(forged)
    assert (len(frames), done) == (1, "data: [DONE]")
    assert "x-forged" not in reply.headers
    assert not re.search(r"^x-forged|\x1b", server.log.read_text(), re.MULTILINE)
