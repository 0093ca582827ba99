import dataclasses
import os
import shutil
import socket
import subprocess

import pytest

from tests.server.process import COMMAND
from tests.tiny import edit_json
from tokenloom.engine.config import EngineConfig
from tokenloom.server.cli import build_parser


def last_words(*arguments, **environment):
    run = subprocess.run(
        [*COMMAND, "serve", "--port=0", *arguments],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert run.returncode == 1
    (line,) = [line for line in run.stderr.splitlines() if " INFO " not in line]
    assert line.startswith("error: ")
    return line


def test_a_wrong_model_name_gets_one_line():
    assert "nobody/nothing" in last_words("nobody/nothing", HF_HUB_OFFLINE="1")


def test_an_unsupported_architecture_gets_one_line(byte_model, tmp_path):
    shutil.copy(byte_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["MambaForCausalLM"])
    assert "MambaForCausalLM" in last_words(tmp_path)


def test_a_taken_port_gets_one_line(byte_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in last_words(byte_model, f"--port={taken.getsockname()[1]}")


def test_too_little_memory_gets_one_line(byte_model):
    assert "not enough memory" in last_words(byte_model, f"--kv-cache-tokens={2**40}")


def test_start_up_reports_its_progress(server):
    log = server.log.read_text()
    places = [log.index(word) for word in ("Loading", "Warming up", "Device", "KV cache", "http")]
    assert places == sorted(places)


@pytest.mark.parametrize("field", dataclasses.fields(EngineConfig), ids=lambda field: field.name)
def test_every_engine_setting_has_a_flag(field):
    assert field.name in vars(build_parser().parse_args(["serve", "model"]))
