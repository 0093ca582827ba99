import dataclasses
import os
import shutil
import signal
import socket
import subprocess

import openai
import pytest

from tests.server.process import COMMAND, SMALL_FLAGS, serving
from tests.tiny import edit_json
from tokenloom.engine.config import EngineConfig, SliceConfig
from tokenloom.server.cli import build_parser
from tokenloom.server.config import ReplicaConfig, ServerConfig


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


@pytest.mark.slow
def test_an_unsupported_architecture_gets_one_line(byte_model, tmp_path):
    shutil.copy(byte_model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["MambaForCausalLM"])
    assert "MambaForCausalLM" in last_words(tmp_path)


@pytest.mark.slow
def test_a_taken_port_gets_one_line(byte_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in last_words(byte_model, f"--port={taken.getsockname()[1]}")


@pytest.mark.slow
def test_too_little_memory_gets_one_line(byte_model):
    assert "not enough memory" in last_words(byte_model, f"--kv-cache-tokens={2**40}")


@pytest.mark.slow
def test_ctrl_c_ends_running_streams_with_an_error_and_no_traceback(piece_model, tmp_path):
    with serving(piece_model, tmp_path, *SMALL_FLAGS) as server:
        endless = {"n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
        stream = server.lenient.completions.create(model="m", prompt="a", stream=True, **endless)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(timeout=60) == 130
        assert "Traceback" not in server.log.read_text()


def test_start_up_reports_its_progress(server):
    log = server.log.read_text()
    places = [log.index(word) for word in ("Warming up", "Loading", "Device", "KV cache", "http")]
    assert places == sorted(places)


def test_every_setting_has_a_flag_and_every_flag_a_setting():
    kinds = EngineConfig, ReplicaConfig, ServerConfig, SliceConfig
    settings = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    flags = vars(build_parser().parse_args(["serve", "model"])).keys()
    assert settings - {"architecture"} == flags - {"command", "config"}


@pytest.mark.parametrize(
    "arguments",
    [
        "--version",
        "--help",
        *(f"{c} --help" for c in ("serve", "chat", "batch", "convert", "plan")),
    ],
)
def test_help_and_version_need_no_jax(arguments):
    script = "import sys; sys.modules['jax'] = None; from tokenloom.server.cli import main; main()"
    run = subprocess.run([COMMAND[0], "-c", script, *arguments.split()], capture_output=True)
    assert run.returncode == 0, run.stderr
    assert (b"\nmodel:\n" if " " in arguments else b"tokenloom") in run.stdout
