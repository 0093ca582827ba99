import json
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from tests.conftest import SMALL
from tests.tiny import edit_json
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.models.registry import identify


@pytest.fixture
def folder(byte_model, tmp_path):
    return shutil.copytree(byte_model, tmp_path / "model")


def refusal(model, **settings):
    with pytest.raises(StartupError) as error:
        LLM(model, **SMALL | settings)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "mlp"),
        ({"vocab_size": 2**30}, "not enough memory"),
    ],
)
def test_a_model_we_cannot_run_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_length": 5}, "max_model_len'"),
        ({"dtype": "float16"}, "dtype"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_model_len": 513}, "--max-model-len"),
        ({"kv_cache_tokens": 2**40}, "--kv-cache-tokens"),
        ({"chat_template": "missing.jinja"}, "--chat-template"),
    ],
)
def test_a_bad_setting_is_refused_by_name(byte_model, settings, named):
    assert named in refusal(byte_model, **settings)


def test_broken_files_are_named(folder):
    weights = folder / "model.safetensors"
    tensors = load_file(weights)
    del tensors["model.norm.weight"]
    save_file(tensors, weights)
    assert "model.norm.weight" in refusal(folder)
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "model.safetensors" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "config.json" in refusal(folder)
    assert "not a folder" in refusal(folder / "elsewhere")


def test_both_spellings_of_rotary_settings_agree(piece_model):
    new = json.loads((piece_model / "config.json").read_text())
    scaling = dict(new["rope_parameters"])
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta")}
    assert identify(old | {"rope_scaling": scaling}) == identify(new) != identify(old)


def test_random_weights_need_only_a_config_and_no_server_libraries(byte_model, tmp_path):
    shutil.copy(byte_model / "config.json", tmp_path)
    script = f"""
import sys
for name in "fastapi", "pydantic", "torch", "xgrammar", "orbax", "jsonschema", "uvicorn":
    sys.modules[name] = None  # importing it now fails
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams
with LLM(sys.argv[1], load_format="dummy", **{SMALL}) as llm:
    (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=5, ignore_eos=True))
print(len(result.choices[0].token_ids))
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, timeout=300)
    assert run.stdout == b"5\n", run.stderr.decode()
