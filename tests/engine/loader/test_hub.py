"""Downloads, against a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tiny import edit_json

SCRIPT = """
import sys
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.loader.checkpoint import Checkpoint
for name in sys.argv[1:]:
    model, _, revision = name.partition("@")
    try:
        source = Checkpoint(EngineConfig(model=model, revision=revision or None))
        source.reader()
        print(source.arch.context_length)
    except StartupError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        _, kind, revision, *name = self.path.partition("?")[0].partition("/org/")[2].split("/")
        commit = {"main": "a" * 40, "old": "b" * 40}.get(revision, revision)
        if self.headers["Authorization"] != "Bearer granted":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            self.server.fetched.add(name[0])
            tag = hashlib.sha1(files[name[0]]).hexdigest()
            return self.reply(200, files[name[0]], {"ETag": tag, "X-Repo-Commit": commit})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body


@pytest.fixture
def hub(byte_model, tmp_path):
    files = {file.name: file.read_bytes() for file in byte_model.iterdir()}
    files |= {"pytorch_model.bin": b"a pickle", "modeling.py": b"remote code"}
    (config := tmp_path / "config.json").write_bytes(files["config.json"])
    edit_json(config, max_position_embeddings=99)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {"a" * 40: files, "b" * 40: files | {"config.json": config.read_bytes()}}
        server.fetched = set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_revisions_tokens_gates_and_offline_mode(hub, tmp_path):
    def load(*names, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = sys.executable, "-c", SCRIPT, *(f"org/model{name}" for name in names)
        run = subprocess.run(command, env=environment | variables, capture_output=True, timeout=120)
        assert run.returncode == 0, run.stderr.decode()
        return run.stdout.decode().splitlines()

    (refusal,) = load("")
    assert "'org/model': it is gated" in refusal
    main, old, missing = load("", "@old", "@nope", HF_TOKEN="granted")
    assert (main, old) == ("512", "99")
    assert "no revision 'nope'" in missing
    assert "model.safetensors" in hub.fetched
    assert not hub.fetched & {"pytorch_model.bin", "modeling.py"}
    hub.commits.clear()
    old, missing = load("@old", "@never-fetched", HF_HUB_OFFLINE="1")
    assert old == "99"
    assert "offline" in missing
