"""A real `tokenloom serve` process on a port of its own."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import SMALL

COMMAND = [sys.executable, "-m", "tokenloom.server"]
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
START_SECONDS = 600  # beside another test, a replica on a CPU may get only a tenth of its core


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        options = {"api_key": "none", "max_retries": 0, "timeout": 120}
        self.lenient = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", _strict_response_validation=True, **options
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url, _strict_response_validation=True, **options
        )

    def replica_pid(self, index):
        lines = re.findall(rf"Replica {index} is ready, as process (\d+)", self.log.read_text())
        return int(lines[-1])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return value


@contextmanager
def serving(model, folder, *flags, command=COMMAND):
    log = folder / "server.log"
    with log.open("w") as file:
        arguments = [*command, "serve", model, "--port=0", "--served-model-name", "m", *flags]
        process = subprocess.Popen(arguments, stdout=file, stderr=file, cwd=folder)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r"Serving .* at (http://\S+)/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Server(process, log, found[1])
    finally:
        process.kill()
        process.wait()
