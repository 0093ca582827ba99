"""All that a release offered is still there. The JSON files must never be written again.

tests/engine/test_invariance.py pins the tokens of a seed, and tests/engine/tools/test_convert.py
the checkpoints.
"""

import json
from pathlib import Path

import pytest

from tests.released.surface import describe
from tests.server.hosted import hosting
from tests.server.scripted import ScriptedEngine
from tokenloom.engine.config import EngineConfig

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
        return describe(server.url)


@pytest.mark.parametrize("kind", ["python", "flags", "routes", "metrics"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone(today, release, kind):
    released = json.loads(release.read_text())[kind]
    assert released
    assert sorted(set(released) - set(today[kind])) == []


def test_llm_takes_its_released_settings():
    assert RELEASES
    assert vars(EngineConfig.from_settings("m", LLM_SETTINGS)).items() >= LLM_SETTINGS.items()
