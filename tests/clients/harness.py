"""Runs a client where it can reach nothing but our server, and records what it sends."""

import json
import os
import re
import shutil
import socket
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "TOKENLOOM_CLIENTS"  # a virtual environment, with node_modules in it
PORT = 8000
# Codex picks its tools by the model's name. The first has a custom tool for patches. The second has
# a custom tool for code, and lists its tools in the input.
ALIASES = "gpt-5.5", "gpt-6-sol"
PAGE = Path(__file__).parents[2] / "docs/clients.md"


class Sandbox:
    """A throw-away home and working folder, and an environment with nothing of the user's."""

    def __init__(self, folder):
        self.clients = Path(os.environ[FOLDER_VARIABLE]).resolve()
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        (self.work / "node_modules").symlink_to(self.clients / "node_modules")

    def run(self, *command, succeeds=True, **variables):
        """Returns what the command printed."""
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "clients call home, so run them with `make test-clients`"
        folders = self.clients / "bin", Path(shutil.which("node")).parent, "/usr/bin", "/bin"
        done = subprocess.run(
            command,
            env={"HOME": str(self.home), "PATH": ":".join(map(str, folders)), **variables},
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode == 0) == succeeds, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout


class Exchange(NamedTuple):
    path: str
    body: dict
    status: int


class Recorder:
    """Keeps each POST, and also writes it to a file, for when a new version of a client fails."""

    def __init__(self, file):
        self._file, self.exchanges = file, []

    def wrap(self, app):
        async def recording(scope, receive, send):
            chunks = []

            async def receiving():
                message = await receive()
                chunks.append(message.get("body", b""))
                return message

            async def sending(message):
                if message["type"] == "http.response.start" and scope["method"] == "POST":
                    body = json.loads(b"".join(chunks) or "{}")
                    self._add(Exchange(scope["path"], body, message["status"]), scope["headers"])
                await send(message)

            await app(scope, receiving, sending)

        return recording

    def _add(self, exchange, headers):
        self.exchanges.append(exchange)
        row = exchange._asdict() | {"headers": {k.decode(): v.decode() for k, v in headers}}
        with self._file.open("a") as file:
            print(json.dumps(row), file=file)


def recipe(heading):
    """The first code block under a heading of docs/clients.md, for the model `m`."""
    section = PAGE.read_text().split(f"\n### {heading}\n")[1]
    return re.sub(r"\bMODEL\b", "m", re.search(r"(?s)```\w+\n(.*?)```", section)[1])


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_result(prompt):
    """The tool's result that a prompt in Qwen3's template ends on, if it does."""
    since_reply = prompt.split("<|im_start|>assistant")[-2]
    results = re.findall(r"(?s)<tool_response>\n(.*?)\n</tool_response>", since_reply)
    return results[-1] if results and prompt.count("<|im_start|>assistant") > 1 else None
