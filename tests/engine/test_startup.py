import json
import os
import shutil
import subprocess
import sys
import threading

import jax
import pytest
from safetensors.numpy import load_file, save_file

from tests.conftest import SMALL
from tests.engine.helpers import each_path, slow
from tests.tiny import edit_json
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.kernels.cpu import build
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
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_theta": -1}}, "rope_theta"),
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
        ({"chat_template": "{% for m in messages %}"}, "--chat-template, line 1"),
        ({"chat_template": 5}, "chat_template"),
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
    assert "model.safetensors is cut short in the tensor model.layers.1." in refusal(folder)
    weights.rename(folder / "pytorch_model.bin")
    assert "only safetensors" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "config.json" in refusal(folder)
    for name in folder / "elsewhere", "~nobody-at-all/model", "/" + "a" * 300:
        assert "not a folder" in refusal(name)


def test_a_stored_head_of_the_wrong_shape_is_refused_though_the_config_is_tied(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][:-1].copy()
    save_file(tensors, folder / "model.safetensors")
    assert "lm_head.weight has shape" in refusal(folder)


def test_both_spellings_of_rotary_settings_agree(piece_model):
    new = json.loads((piece_model / "config.json").read_text())
    scaling = dict(new["rope_parameters"])
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta")}
    assert identify(old | {"rope_scaling": scaling}) == identify(new) != identify(old)


@pytest.mark.slow
def test_random_weights_run_on_a_bare_host_and_compiled_programs_are_kept(byte_model, tmp_path):
    shutil.copy(byte_model / "config.json", tmp_path)
    script = """
import sys
for name in "fastapi", "pydantic", "torch", "xgrammar", "orbax", "jsonschema", "uvicorn":
    sys.modules[name] = None  # importing it now fails
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams
with LLM(sys.argv[1], load_format="dummy", max_num_batched_tokens=1) as llm:
    (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=5, ignore_eos=True))
print(len(result.choices[0].token_ids))
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = sys.executable, "-c", script, tmp_path
    run = subprocess.run(command, capture_output=True, timeout=300, env=environment)
    assert run.stdout == b"5\n", run.stderr.decode()
    assert list((tmp_path / "tokenloom/jax").glob("jit_sample-*"))
    native = jax.default_backend() == "cpu" and build.find_compiler() is not None
    assert len(list(tmp_path.glob("tokenloom/kernels/*.so"))) == native


@each_path
@pytest.mark.parametrize("devices", [1, slow(2)])
def test_what_is_compiled_ahead_is_what_runs(backend, devices, byte_model):
    compiled = []

    def note(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append((fun_name, threading.current_thread().name.partition("_")[0]))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        settings = SMALL | {"tensor_parallel_size": devices, "attention_backend": backend}
        with LLM(byte_model, **settings) as llm:
            native = llm._engine.layout.numerics.native
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    for program in (
        *(["forward"] if native else ["prepare_inputs", "layers"]),
        "sample",
        "score_prompt",
    ):
        assert {thread for name, thread in compiled if name == f"jit({program})"} == {
            "tokenloom-ahead"
        }


@pytest.mark.slow
def test_64_bit_types_change_neither_the_kernels_nor_the_tokens(byte_model):
    script = """
import sys
from tokenloom.engine import LLM
from tokenloom.engine.llm import layout_of
from tokenloom.sampling import SamplingParams
with LLM(sys.argv[1], max_num_batched_tokens=1) as llm:
    params = SamplingParams(max_tokens=5, ignore_eos=True, seed=0, top_p=0.9)
    print(layout_of(llm).backend.name, llm.generate([[1, 2, 3]], params)[0].choices[0].token_ids)
"""
    command = sys.executable, "-c", script, byte_model
    narrow, wide = (
        subprocess.check_output(command, timeout=300, env=os.environ | {"JAX_ENABLE_X64": on})
        for on in "01"
    )
    assert narrow.count(b",") == 4
    assert wide == narrow
