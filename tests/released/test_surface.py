"""All that a release offered is still there. The JSON files must never be written again.

tests/engine/test_invariance.py pins the tokens of a seed, and tests/engine/tools/test_convert.py
the checkpoints.
"""

import json
from pathlib import Path

import pytest

from tests.released.surface import describe, lost
from tests.server.hosted import hosting
from tests.server.scripted import ScriptedEngine
from tokenloom.engine.config import EngineConfig
from tokenloom.sampling import InvalidRequestError
from tokenloom.server.config import ServerConfig

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
# The keywords of `LLM` in the first release, which its signature does not show.
LLM_SETTINGS = {
    "revision": "main",
    "architecture": "{}",
    "dtype": "bfloat16",
    "quantization": "int8",
    "load_format": "dummy",
    "max_model_len": 8,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 4,
    "block_size": 4,
    "tensor_parallel_size": 1,
    "attention_backend": "xla",
    "kv_cache_tokens": 16,
    "enable_prefix_caching": False,
    "step_timeout": 5,
    "profile_dir": "trace",
    "chat_template": "{{ 1 }}",
    "logprobs_mode": "processed_logprobs",
    "generation_config": "none",
    "override_generation_config": {"top_k": 1},
}


@pytest.fixture(scope="module")
def today(byte_model, tmp_path_factory):
    engine = ScriptedEngine(byte_model)
    with hosting("m", tmp_path_factory.mktemp("surface"), scripted=engine) as server:
        assert "<html" in server.http.get("/").text  # the playground, which OpenAPI leaves out
        return describe(server.url)


@pytest.mark.parametrize("kind", ["python", "flags", "routes", "metrics"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone(today, release, kind):
    released = json.loads(release.read_text())[kind]
    assert released
    assert lost(released, today[kind]) == []


def test_a_body_may_take_more_but_never_less():
    narrow, wide = "POST /a body.b.c: string d", "POST /a body.b?.c?: string"
    assert lost([narrow], [wide]) == []
    for less in narrow, "POST /a body.b.c?: string", "POST /a body.b?.c?: string d":
        assert lost([wide], [less]) == [wide]
    assert lost(["POST /a reply.b: string"], ["POST /a reply.b?: string"]) != []


def test_llm_takes_its_released_settings():
    assert RELEASES
    assert vars(EngineConfig.from_settings("m", LLM_SETTINGS)).items() >= LLM_SETTINGS.items()


def test_the_flags_have_their_released_defaults(monkeypatch):
    monkeypatch.delenv("TOKENLOOM_API_KEY", raising=False)
    automatic = "dtype", "load_format", "attention_backend", "generation_config"
    engine = dict.fromkeys(LLM_SETTINGS) | dict.fromkeys(automatic, "auto")
    engine |= {"enable_prefix_caching": True, "step_timeout": 300}
    assert vars(EngineConfig(model="m")).items() >= engine.items()
    server = {"host": "127.0.0.1", "port": 8000, "served_model_name": (), "api_key": ()}
    server |= {"tool_call_parser": "auto", "reasoning_parser": "auto", "allowed_origins": ()}
    server |= {"max_waiting_requests": 16_384, "max_body_bytes": 2**25, "drain_seconds": 25}
    assert vars(ServerConfig()).items() >= server.items()


def test_an_invalid_request_error_has_its_released_attributes():
    error = InvalidRequestError(field="a", message="b")
    assert (error.field, error.message, str(error), error.args) == ("a", "b", "b", ("a", "b"))
