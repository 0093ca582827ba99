import io
import re
import socket

import pytest

from tests.engine.helpers import run_in_process
from tests.server.process import SMALL_FLAGS


@pytest.mark.parametrize("remote", [False, True])
def test_a_conversation_keeps_its_history_until_told_not_to(
    remote, server, piece_model, monkeypatch, capsys
):
    def reply_to(*texts):
        roles = "system", "user", "assistant", "user"
        turns = [{"role": r, "content": t} for r, t in zip(roles, ["hi", *texts], strict=False)]
        options = {"model": "m", "messages": turns, "temperature": 0, "max_tokens": 12}
        return server.client.chat.completions.create(**options).choices[0].message.content

    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/new\ntwo\n"))
    where = ["--url", f"{server.url}/v1"] if remote else [piece_model, *SMALL_FLAGS]
    run_in_process("chat", *where, "--system=hi", "--temperature=0", "--max-tokens=12")
    replies = reply_to("one"), reply_to("one", reply_to("one"), "two"), reply_to("two")
    assert replies[1] != replies[2]
    printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", "\n".join(replies))
    assert capsys.readouterr().out == printable + "\n"


def test_a_refusal_or_an_absent_server_gets_one_line(server, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n"))
    with pytest.raises(SystemExit, match="400: temperature must be"):
        run_in_process("chat", "--url", server.url, "--temperature=-1")
    with socket.socket() as unlistening, pytest.raises(SystemExit, match="cannot reach"):
        unlistening.bind(("127.0.0.1", 0))
        run_in_process("chat", "--url", f"127.0.0.1:{unlistening.getsockname()[1]}")
