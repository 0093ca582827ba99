import io
import json
import logging
import re
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.engine.helpers import run_in_process
from tests.server.process import COMMAND, SMALL_FLAGS
from tokenloom import engine
from tokenloom.engine.errors import StartupError
from tokenloom.server.cli.chat import converse
from tokenloom.server.cli.client import RemoteClient

DONE = b"data: [DONE]\n"


def frame(content, finish_reason=None):
    choice = {"delta": {"content": content}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n".encode()


def scripted(*replies):
    """A server that sends these lines, or raises, and the texts of each request that it got."""
    left, asked = iter(replies), []

    def call(path, body, on_line):
        asked.append([message["content"] for message in json.loads(body)["messages"]])
        for line in next(left):
            if not isinstance(line, bytes):
                raise line
            on_line(line)

    return call, asked


@pytest.fixture
def type_in(monkeypatch):
    def type_in(*lines, terminal=True):
        monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: terminal))
        monkeypatch.setattr("builtins.input", Mock(side_effect=[*lines, EOFError]))

    return type_in


@pytest.mark.parametrize("remote", [False, True])
def test_a_conversation_keeps_its_history_until_told_not_to(
    remote, server, piece_model, monkeypatch, capsys, caplog
):
    def reply_to(*texts):
        roles = "system", "user", "assistant", "user"
        turns = [{"role": r, "content": t} for r, t in zip(roles, ["hi", *texts], strict=False)]
        options = {"model": "m", "messages": turns, "temperature": 0, "max_tokens": 12}
        return server.client.chat.completions.create(**options).choices[0].message.content

    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/new\ntwo\n"))
    where = ["--url", f"{server.url}/v1"] if remote else [piece_model, *SMALL_FLAGS]
    caplog.set_level(logging.INFO, "tokenloom")
    run_in_process("chat", *where, "--system=hi", "--temperature=0", "--max-tokens=12")
    replies = reply_to("one"), reply_to("one", reply_to("one"), "two"), reply_to("two")
    assert replies[1] != replies[2]
    printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", "\n".join(replies))
    assert capsys.readouterr().out == printable + "\n"
    assert "Default" not in caplog.text


def test_a_refusal_or_an_absent_server_gets_one_line(server, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))
    with pytest.raises(SystemExit, match="400: temperature must be"):
        run_in_process("chat", "--url", server.url, "--temperature=-1")
    with socket.socket() as unlistening, pytest.raises(SystemExit, match="cannot reach"):
        unlistening.bind(("127.0.0.1", 0))
        run_in_process("chat", "--url", f"127.0.0.1:{unlistening.getsockname()[1]}")


def test_a_model_cannot_steer_the_terminal(server, type_in, capsys):
    options = {"guided_regex": r"a\x1b\[2Jb", "max_tokens": 30}
    turns = [{"role": "user", "content": "one"}]
    reply = server.http.post("/v1/chat/completions", json=options | {"messages": turns}).json()
    assert reply["choices"][0]["message"]["content"] == "a\x1b[2Jb"
    type_in("one", terminal=False)
    converse(RemoteClient(server.url, None).call, options, None)
    assert capsys.readouterr().out == "a[2Jb\n"


def test_a_full_context_points_to_new(server, type_in, capsys):
    context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    type_in("one", "two " * context)
    converse(
        RemoteClient(server.url, None).call,
        {"max_tokens": 4, "min_tokens": 4, "guided_regex": "a+"},
        None,
    )
    notes = capsys.readouterr().err
    assert "[cut off at --max-tokens]" in notes
    assert re.search(r"error: .*context.*/new", notes)


@pytest.mark.parametrize("rest", [[], [b'data: {"choi']])
def test_a_stream_that_is_cut_is_an_error(rest, type_in):
    type_in("one", terminal=False)
    with pytest.raises(StartupError, match=r"before the reply ended|cut short"):
        converse(scripted([frame("half"), *rest])[0], {}, None)


def test_other_servers_null_or_missing_fields_are_passed_over(type_in, capsys):
    type_in("one", terminal=False)
    odd = [{"choices": None, "error": None}, {"choices": [{}]}, {"choices": [{"delta": None}]}]
    lines = [f"data: {json.dumps(chunk)}\n".encode() for chunk in odd]
    converse(scripted([*lines, frame("fine", "stop"), DONE])[0], {}, None)
    assert capsys.readouterr().out == "fine\n"


def test_a_named_model_needs_no_list_of_models(server, type_in, monkeypatch, capsys):
    monkeypatch.delattr(RemoteClient, "first_model")
    type_in("one", terminal=False)
    run_in_process("chat", "m", "--url", server.url, "--max-tokens=2")
    assert capsys.readouterr().out.endswith("\n")


def test_a_character_that_the_terminal_lacks_is_replaced(type_in, monkeypatch):
    type_in("one", terminal=False)
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    converse(scripted([frame("café", "stop"), DONE])[0], {}, None)
    assert out.buffer.getvalue() == b"caf?\n"


@pytest.mark.parametrize("remote", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_closed_pipe_ends_it_quietly(remote, server, piece_model):
    where = ["--url", server.url] if remote else [piece_model, *SMALL_FLAGS]
    command = [*COMMAND, "chat", *where, "--max-tokens=5"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.close()
        assert not re.search(b"Traceback|[Ee]rror", process.communicate(b"one\n")[1])
    assert process.returncode == 141


def test_ctrl_c_clears_a_line_or_stops_a_reply_and_no_empty_turn_is_kept(type_in, capsys):
    type_in(KeyboardInterrupt, "stopped", "unanswered", "empty", "last", "/exit", "unread")
    call, asked = scripted(
        [frame("half"), KeyboardInterrupt],
        [KeyboardInterrupt],
        [frame("", "stop"), DONE],
        [frame("long", "length"), DONE],
    )
    converse(call, {}, None)
    assert asked[3:] == [["stopped", "half", "last"]]
    assert capsys.readouterr().err.endswith("if the context is full, /new starts again]\n")


def test_the_engines_exports_are_lazy_so_the_client_needs_no_jax():
    script = "import sys; sys.modules['jax'] = None; import tokenloom.server.cli.chat"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [getattr(engine, name).__name__ for name in engine.__all__] == engine.__all__
    assert not hasattr(engine, "Missing")
