"""Real clients against the real application. `make test-clients` installs and runs them."""

import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

pytest.importorskip("fastapi", reason="the engine's tests also run on hosts without the server")

from tests.clients.harness import ALIASES, FOLDER_VARIABLE, PORT, Recorder, Sandbox, template
from tests.conftest import REAL_MODEL
from tests.server.scripted import ScriptedEngine

NEED_CLIENTS = ["test_agents.py", "test_frameworks.py", "test_router.py"]
collect_ignore = [] if FOLDER_VARIABLE in os.environ else NEED_CLIENTS


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.fixture
def engine():
    """A scripted model with a real tokenizer, and Qwen3's template, which reasons and calls."""
    folder = Path(hf_hub_download(REAL_MODEL, "tokenizer.json")).parent
    return ScriptedEngine(folder, template("qwen3"), max_model_len=32_768)


@pytest.fixture
def exchanges(engine, tmp_path):
    """Serves `engine` at the address that the docs give. Lists what is posted to it."""
    from tests.server.hosted import hosting  # only once JAX has been configured

    recorder = Recorder(tmp_path / "requests.jsonl")
    with hosting("m", tmp_path, *ALIASES, scripted=engine, port=PORT, wrap=recorder.wrap) as server:
        yield recorder.exchanges
        assert "Traceback" not in server.log.read_text()
