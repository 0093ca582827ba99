"""Each failure is injected into a real server, beside a request that must not notice."""

import asyncio
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import openai
import pytest
from fastapi import Response
from safetensors.numpy import load_file, save_file

from tests.engine.helpers import wait_until
from tests.server import faulty
from tests.server.process import COMMAND, SMALL_FLAGS, serving
from tokenloom.engine.messages import Ending, EngineOutput
from tokenloom.engine.stats import EngineStats
from tokenloom.engine.stream import EventStream
from tokenloom.sampling.constraints import GrammarError
from tokenloom.sampling.grammar.compiler import GrammarCompiler
from tokenloom.server.app import middleware
from tokenloom.server.config import ServerConfig
from tokenloom.server.launch import http_server

FAULTY = [sys.executable, "-P", faulty.__file__]  # or tests/server/http would hide `http`
POISON = 200  # a token whose embedding is NaN
LONG = {"prompt": [5, 6], "max_tokens": 500, "ignore_eos": True, "logit_bias": {POISON: -100}}
PLAIN = LONG | {"max_tokens": 40, "seed": 1}


@pytest.fixture(scope="module")
def model(piece_model, tmp_path_factory):
    folder = shutil.copytree(piece_model, tmp_path_factory.mktemp("poisoned") / "model")
    for file in folder.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(file)):
            tensors["model.embed_tokens.weight"][POISON] = float("nan")
            save_file(tensors, file)
    return folder


@pytest.fixture(scope="module")
def frail(model, tmp_path_factory):
    flags = *SMALL_FLAGS, "--max-waiting-requests=128"
    with serving(model, tmp_path_factory.mktemp("frail"), *flags, command=FAULTY) as running:
        yield running


def complete(server, body):
    return server.http.post("/v1/completions", json=body)


def text_of(reply):
    return reply.raise_for_status().json()["choices"][0]["text"]


def open_request(server, body):
    """A client that has sent its request, and reads nothing."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(data)}\r\n"
    client.sendall(f"{head}content-type: application/json\r\n\r\n{data}".encode())
    return client


def wait_for_load(server, count):
    names = "vllm:num_requests_running", "vllm:num_requests_waiting"
    wait_until(lambda: sum(map(server.metric, names)) == count)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        {"seed": faulty.NO_RECORD},
        {"seed": faulty.NO_TEXT},
        {"seed": faulty.NO_REPLY},
        {"seed": faulty.NO_MASK, "guided_regex": "a+"},
        {"prompt": [5, 6, 7, 8, 9, POISON, 5, 6, 7]},
    ],
    ids=["record", "detokeniser", "writer", "grammar", "non-finite"],
)
def test_an_error_ends_its_own_request_alone_and_shows_nothing_inside(frail, fault, stream):
    expected = text_of(complete(frail, PLAIN))
    with ThreadPoolExecutor() as pool:
        bodies = PLAIN, PLAIN | fault | {"stream": stream}, PLAIN
        first, broken, last = pool.map(lambda body: complete(frail, body), bodies)
    assert text_of(first) == text_of(last) == expected
    assert broken.status_code == (200 if stream else 500)
    assert '"server_error"' in broken.text
    assert not re.search("secret|Traceback", broken.text)
    wait_for_load(frail, 0)
    assert frail.metric("vllm:kv_cache_usage_perc") == 0
    wait_until(lambda: f"[{broken.headers['x-request-id']}] " in frail.log.read_text())
    assert "\n00:00:00 INFO forged" not in frail.log.read_text()


def test_a_compiler_that_fails_shows_its_cause_only_in_the_log(frail):
    reply = complete(frail, PLAIN | {"guided_regex": faulty.NO_GRAMMAR})
    assert reply.status_code == 500
    assert "secret" not in reply.text
    assert "/secret/path" in frail.log.read_text().partition("grammar compiler failed")[2]
    assert text_of(complete(frail, PLAIN | {"guided_regex": "lucky"})) == "lucky"


def test_a_checker_that_cannot_start_shows_no_path():
    with pytest.raises(GrammarError, match=r"^no checker could start \(OSError\)$"):
        GrammarCompiler(list)._validate(SimpleNamespace(fork=faulty.fail), None, "")


def test_pages_that_gave_non_finite_logits_leave_the_prefix_cache(frail):
    start = list(range(20, 32))
    assert complete(frail, PLAIN | {"prompt": [*start, POISON]}).status_code == 500
    usage = complete(frail, PLAIN | {"prompt": [*start, 5]}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_work_whether_running_or_queued(frail, stream):
    aborted = frail.metric("vllm:request_success_total", finished_reason="abort")
    clients = [open_request(frail, LONG | {"n": 10, "stream": stream}) for _ in range(10)]
    wait_until(lambda: frail.metric("vllm:num_requests_waiting") > 86)
    for client in clients:
        client.close()
    wait_for_load(frail, 0)
    assert frail.metric("vllm:request_success_total", finished_reason="abort") - aborted > 80
    assert frail.metric("vllm:kv_cache_usage_perc") == 0


def test_a_client_that_stops_reading_is_cut_off_with_an_error(frail):
    before = frail.metric("vllm:generation_tokens_total")
    with open_request(frail, LONG | {"n": 128, "stream": True, "logprobs": 20}) as client:
        wait_until(lambda: frail.metric("vllm:num_requests_running"))
        assert text_of(complete(frail, PLAIN))
        wait_for_load(frail, 0)
        assert frail.metric("vllm:generation_tokens_total") - before < 128 * 500 / 4
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        assert b"500 tokens behind" in client.makefile("rb").read()[-300:]


def test_the_queue_counts_requests_and_not_their_choices(frail):
    many = LONG | {"prompt": [[5]] * 4096, "n": 4}
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(open_request(frail, many))
        wait_until(lambda: frail.metric("vllm:num_requests_waiting") > 65_000)
        assert complete(frail, PLAIN | {"n": 8}).status_code == 200
        assert complete(frail, many).status_code == 429
    wait_for_load(frail, 0)


def test_a_full_queue_is_a_429_until_there_is_room(frail):
    with ExitStack() as clients:
        for _ in range(140):
            clients.enter_context(open_request(frail, LONG | {"n": 8}))
        wait_until(lambda: complete(frail, PLAIN | {"top_p": 7}).status_code == 429)
        assert complete(frail, PLAIN).headers["retry-after"] == "1"
    wait_for_load(frail, 0)
    assert complete(frail, PLAIN | {"n": 64, "max_tokens": 1}).status_code == 200


def test_a_busy_server_reports_its_load(frail):
    complete(frail, LONG)
    line = r"\d+ prompt and [1-9]\d* output tokens a second; \d running, \d+ waiting; cache \d+%"
    wait_until(lambda: re.search(line, frail.log.read_text()))


def endless_stream(server, n=2):
    body = {"extra_body": LONG | {"n": n}, "stream": True}
    stream = server.lenient.completions.create(model="m", prompt="", **body)
    next(stream)
    return stream


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "named"), [(faulty.STEP_FAILS, "step failed"), (faulty.STEP_STALLS, "--step-timeout")]
)
def test_a_broken_step_answers_every_waiter_and_ends_the_process(seed, named, model, tmp_path):
    flags = *SMALL_FLAGS, "--step-timeout=3"
    with serving(model, tmp_path, *flags, command=FAULTY) as server:
        stream = endless_stream(server)
        reply = complete(server, PLAIN | {"seed": seed, "n": 20})
        assert (reply.status_code, server.http.get("/health").status_code) == (503, 503)
        assert named in reply.text
        with pytest.raises(openai.APIError, match=named):
            list(stream)
        assert server.process.wait(60) == 1


@pytest.mark.slow
def test_sigterm_refuses_new_work_and_finishes_what_runs(model, tmp_path):
    with serving(model, tmp_path, *SMALL_FLAGS, "--drain-seconds=120") as server:
        stream = endless_stream(server, n=8)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert complete(server, PLAIN).status_code == 503
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_what_outlasts_the_drain_gets_an_error(model, tmp_path):
    with serving(model, tmp_path, *SMALL_FLAGS, "--drain-seconds=0") as server:
        stream = endless_stream(server, n=128)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["Opening", "Warming up"])
def test_ctrl_c_during_start_up_is_clean(stage, model):
    command = *COMMAND, "serve", model, "--port=0", *SMALL_FLAGS
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stderr if stage in line)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130


def test_a_backlog_of_tokens_lets_other_streams_run():
    async def read():
        request, turns, events = Mock(**{"params.n": 1}), [], []
        stream = EventStream(Mock(), [request])
        (state,) = stream.requests
        for token in range(4999):
            stream.receive(state.to_event(EngineOutput(request.id, 0, token)))
        last = EngineOutput(request.id, 0, 4999, ending=Ending("length"))
        stream.receive(state.to_event(last))
        while batch := await stream.read():
            events += batch
            asyncio.get_running_loop().call_soon(lambda seen: turns.append(len(seen)), events)
        assert [event.token_id for event in events] == list(range(5000))
        assert max(b - a for a, b in pairwise([0, *turns, 5000])) < 500

    asyncio.run(read())


@contextmanager
def without_a_model(drain_seconds=0):
    """The gate and the HTTP server around routes that answer, wait or flood."""

    async def routes(scope, receive, send):
        await receive()
        if scope["path"] == "/":
            return await Response()(scope, receive, send)
        if scope["path"] == "/large":
            return await Response(bytes(2**25))(scope, receive, send)
        if scope["path"] == "/v1/completions":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": bytes(2**24), "more_body": True})
        await receive()

    def refuse(_, error):
        return Response(error.message, error.status)

    door = middleware.AdmissionMiddleware(routes, refuse, api_keys=(), max_body_bytes=2**18)
    engine = Mock(stats=EngineStats)
    server = http_server.Server(door, engine, ServerConfig(drain_seconds=drain_seconds))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started)
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
                yield SimpleNamespace(
                    url=url, http=http, gate=door, stop=server.handle_exit, thread=thread
                )
        finally:
            server.handle_exit(signal.SIGTERM, None)
            thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the socket option")
def test_a_client_that_never_reads_again_is_dropped(monkeypatch):
    monkeypatch.setattr(http_server, "UNREAD_SECONDS", 1)
    with without_a_model() as server, open_request(server, {}):
        wait_until(lambda: server.gate.active)
        wait_until(lambda: not server.gate.active, 15)


def test_large_bodies_that_fill_their_room_keep_out_only_large_ones(monkeypatch):
    monkeypatch.setattr(middleware, "BODIES_AT_ONCE", 1)
    with without_a_model() as server:
        with open_request(server, "a" * (2**18 - 2)):
            wait_until(lambda: server.gate._held_bytes == 2**18)
            assert server.http.post("/", content=bytes(2**18)).status_code == 429
            assert server.http.post("/", json=PLAIN).status_code == 200
        wait_until(lambda: not server.gate.active)
        assert server.http.post("/", content=bytes(2**18)).status_code == 200


def test_small_bodies_have_a_ceiling_too(monkeypatch):
    monkeypatch.setattr(middleware, "BODIES_AT_ONCE", 1)
    with without_a_model() as server, ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(open_request(server, "a" * (2**17 - 2)))
        wait_until(lambda: server.gate._held_bytes == 2**19)
        assert server.http.post("/", json=PLAIN).status_code == 429


def test_the_drain_waits_for_a_finished_reply_to_be_read(monkeypatch):
    monkeypatch.setattr(http_server, "FLUSH_SECONDS", 0)
    with without_a_model(60) as server, server.http.stream("POST", "/large", json={}) as reply:
        wait_until(lambda: not server.gate.active)
        server.stop(signal.SIGTERM, None)
        server.thread.join(2)
        assert server.thread.is_alive()
        assert len(reply.read()) == 2**25


def test_a_body_that_stops_coming_is_a_408(monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SILENCE_SECONDS", 0.1)
    with without_a_model() as server:
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as client:
            client.sendall(b"POST / HTTP/1.0\r\ncontent-length: 9\r\n\r\n{")
            assert b" 408 " in client.recv(100)
        assert not server.gate.active


def test_what_outlasts_the_drain_before_reaching_the_engine_is_a_503():
    with without_a_model() as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, "/compiling", json={})
        wait_until(lambda: server.gate.active)
        server.stop(signal.SIGTERM, None)
        assert (reply.result().status_code, reply.result().text) == (503, middleware.SHUTTING_DOWN)


def test_the_usual_limit_on_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, before[0] - 1), before[1]))
    lowered = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        with without_a_model():
            assert resource.getrlimit(resource.RLIMIT_NOFILE) > lowered
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
