"""Lines that were written for vLLM. The sizes are the examples in its own documentation."""

import logging
import os
import re
import shlex

import pytest

from tests.server.process import SMALL_FLAGS, serving
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig, SpeculativeConfig
from tokenloom.server.cli import build_parser, vllm_flags
from tokenloom.server.cli.config_file import apply_config
from tokenloom.server.cli.flags import pick
from tokenloom.server.cli.vllm_config import with_variables
from tokenloom.server.config import ServerConfig


def read(line, command="serve"):
    """Returns the settings that the line gives, but for its command, and its notes."""
    settings = apply_config(vars(build_parser().parse_args([command, *shlex.split(line)])))
    del settings["command"]
    remarks = settings.pop("remarks", None)
    return settings, remarks.notes if remarks else []


@pytest.fixture
def refusals(capsys):
    def refused(line):
        with pytest.raises(SystemExit, match="2"):
            read(line)
        return capsys.readouterr().err.splitlines()

    return refused


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 2", {"tensor_parallel_size": 2}),
        ("-tp=2", {"tensor_parallel_size": 2}),
        ("--tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("--tensor-parallel 2", {"tensor_parallel_size": 2}),
        ("--served_model_name a_b c.d", {"served_model_name": ["a_b", "c.d"]}),
        ("--max-model-len 1k", {"max_model_len": 1000}),
        ("--max-model-len 1K", {"max_model_len": 1024}),
        ("--max-model-len 25.6k", {"max_model_len": 25_600}),
        ("--max-num-batched-tokens 1M", {"max_num_batched_tokens": 1_048_576}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--dtype half", {"dtype": "auto"}),
        ("--dtype float16", {"dtype": "auto"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--dtype bf16", {"dtype": "bfloat16"}),
        ("-q int8", {"quantization": "int8"}),
        ("--gpu_memory_utilization .5", {"gpu_memory_utilization": 0.5}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no-disable-prefix-caching", {"enable_prefix_caching": True}),
        ("--load_format mistral", {"load_format": "auto"}),
        ("--attention-backend FLASH_ATTN", {"attention_backend": "auto"}),
        ("--tool-call-parser pythonic", {"tool_call_parser": "auto"}),
        ("--tool-call-parser llama4_json", {"tool_call_parser": "llama3_json"}),
        ("--tool-call-parser granite_toolcall_parser", {"tool_call_parser": "qwen3_coder"}),
        ("--reasoning-parser minimax_m2", {"reasoning_parser": "auto"}),
        ("-q awq_marlin", {"quantization": "awq"}),
        ("-q gptq_marlin", {"quantization": "gptq"}),
        ("-q fbgemm_fp8", {"quantization": "fp8"}),
        ("-q moe_wna16", {}),
        ("--kv_cache_dtype fp8_e4m3", {"kv_cache_dtype": "fp8_e4m3"}),
        ("""--allowed-origins '["*", "http://a"]'""", {"allowed_origins": ["*", "http://a"]}),
        (
            """--override-generation-config '{"top_k": 2}'
            --override-generation-config.top_p=0.5""",
            {"override_generation_config": '{"top_k": 2, "top_p": 0.5}'},
        ),
        (
            """--rope-scaling '{"factor": 4.0}' --hf-overrides.rope_scaling.rope_type yarn""",
            {"hf_overrides": '{"rope_scaling": {"factor": 4.0, "rope_type": "yarn"}}'},
        ),
        ("""-sc '{"method": "mtp"}' """, {"speculative_config": '{"method": "mtp"}'}),
        (
            "--speculative-config.method mtp -sc.num_speculative_tokens=2",
            {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 2}'},
        ),
        (
            "--spec-method eagle3 --spec-model org/head --spec-tokens 3",
            {
                "speculative_config": '{"method": "eagle3", "model": "org/head", '
                '"num_speculative_tokens": 3}'
            },
        ),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 4",
            {"speculative_config": '{"model": "[ngram]", "prompt_lookup_max": 4}'},
        ),
        ("--trust-remote-code", {}),
        ("--enable-auto-tool-choice", {}),
        ("--no-enable-chunked-prefill", {}),
        ("--no-enable-log-requests", {}),
        ("--swap-space 16", {}),
        ("-O 3", {}),
        ("-cc.mode 3", {}),
        ("--limit-mm-per-prompt.video 0", {}),
        ("--structured-outputs-config.backend xgrammar", {}),
        ("-pp 1 --enable-sleep-mode --max-cpu-loras 8 --lora-dtype auto", {}),
        ("-dp 2 --scheduling-policy priority", {"data_parallel_size": 2}),
        ("""--structured-outputs-config '{"backend": "xgrammar"}' """, {}),
        ("--kv-cache-dtype bfloat16 --dtype bfloat16", {"dtype": "bfloat16"}),
        ("--long-prefill-token-threshold 512", {}),
        ("--tokenizer org/a_model", {}),
        ("--download-dir /models", {}),
    ],
)
def test_a_flag_maps_to_ours_with_a_note_wherever_the_model_stands(theirs, ours):
    lines = [f"org/a_model {theirs}", f"{theirs} --model org/a_model"]
    for line in *lines, f"{theirs} --enforce-eager org/a_model":
        assert read(line)[0] == {"model": "org/a_model"} | ours
    assert re.match(r"[\w-]+", theirs)[0] in " ".join(read(lines[0])[1])


def test_the_lora_flags_are_our_own_and_need_no_note():
    settings, notes = read("m --enable-lora --lora-modules a=b c=d")
    assert settings == {"model": "m", "enable_lora": True, "lora_modules": ["a=b", "c=d"]}
    assert not notes


@pytest.mark.parametrize("command", ["serve", "plan", "chat", "batch -i in -o out"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "speculative-config:\n  method: qwen3_next_mtp\n  num_speculative_tokens: 2"),
        ("a.yaml", """speculative_config: '{"method": "mtp", "num_speculative_tokens": 2}'"""),
        ("a.toml", '[speculative-config]\nmethod = "mtp"\nnum-speculative-tokens = 2'),
    ],
)
def test_speculation_may_be_set_in_a_file_and_turned_off_on_the_line(command, name, text, tmp_path):
    (tmp_path / name).write_text(text)
    command, _, rest = command.partition(" ")
    on, off = (
        pick(EngineConfig, read(f"m {rest} --config {tmp_path / name} {more}", command)[0])
        for more in ("", "-sc null")
    )
    assert on.speculative_config == SpeculativeConfig(method="mtp", num_speculative_tokens=2)
    assert off.speculative_config is None


def test_our_own_line_is_read_as_it_is():
    line = (
        "--api-key=-k m --api-key a b --seed 0 --chat-template '- {{ a_b }}' --port=0 --dtype auto"
    )
    expected = {"model": "m", "api_key": ["-k", "a", "b"], "seed": 0, "port": 0, "dtype": "auto"}
    assert read(line) == (expected | {"chat_template": "- {{ a_b }}"}, [])
    settings, notes = read("-iin.jsonl -o=out -- -m", "batch")
    assert ([str(settings[n]) for n in ("input_file", "output_file", "model")], notes) == (
        ["in.jsonl", "out", "-m"],
        [],
    )


@pytest.mark.parametrize(
    ("flag", "names"),
    [
        ("tool_call_parser", "openai gemma4 glm45 glm47 deepseek_v3 deepseek_v31 kimi_k2 olmo3"),
        ("tool_call_parser", "granite granite4 phi4_mini_json"),
        ("reasoning_parser", "openai_gptoss gemma4 glm45 glm47 deepseek_v3 kimi_k2 olmo3 granite"),
        ("quantization", "fp8 compressed-tensors mxfp4 awq gptq"),
        ("kv_cache_dtype", "auto fp8"),
    ],
)
def test_vllms_values_that_are_ours_too_pass_with_no_note(flag, names):
    for name in names.split():
        settings, notes = read(f"m --{flag.replace('_', '-')} {name}")
        assert (settings[flag], notes) == (name, [])


def test_every_refusal_comes_at_once_with_its_advice(refusals):
    advice = {
        "-q bitsandbytes": "--quantization int8",
        "--kv-cache-dtype fp8_e5m2": "--dtype",
        "-pp 2": "--tensor-parallel-size",
        "--lora-dtype float16": "keep its dtype",
        "--tokenizer other": "model's folder",
        "--ssl-keyfile key.pem": "proxy",
        "--session-len 8192": "--max-model-len",
        "--max-model-length 5": "the nearest is --max-model-len",
        "--max-num-seqs 1.5K": "whole number",
        "--tool-call-parser herms": "hermes",
        "--dtype int4": "bfloat16",
        "--speculative-max-model-len 9": "keys of --speculative-config",
    }
    lines = refusals(f"m --trust-remote-code {' '.join(advice)}")
    assert len(lines) == len(advice)
    assert all(text in line for text, line in zip(advice.values(), lines, strict=True))


@pytest.mark.parametrize(
    "line", ["a --model b", "m --trust-remote-code false", "m --port", "m --max"]
)
def test_a_line_that_is_unclear_is_refused(line, refusals):
    assert "error: " in refusals(line)[-1]


def test_a_flag_may_stand_for_a_variable(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    line = "serve m -O3 --download-dir /models --hf-token t --device cpu"
    build_parser().parse_args(line.split()).remarks.apply()
    assert os.environ == {"HF_HUB_CACHE": "/models", "HF_TOKEN": "t", "JAX_PLATFORMS": "cpu"}


def test_an_empty_key_is_still_refused():
    with pytest.raises(StartupError, match="empty"):
        pick(ServerConfig, read("m --api_key ''")[0])


def test_no_secret_is_quoted(refusals):
    assert read("m --api-key -SECRET_a") == ({"model": "m", "api_key": ["-SECRET_a"]}, [])
    assert "SECRET" not in str(read("m --api_key SECRET --hf-token SECRET")[1])
    assert "SECRET" not in str(refusals("m --apikey SECRET --api-keys=SECRET"))


def test_no_row_of_the_tables_hides_behind_one_of_our_flags():
    ours = vars(build_parser().parse_args(["serve"]))
    del ours["data_parallel_size"], ours["stream_interval"]  # their rows are for `chat`
    rows = " ".join([*vllm_flags.NO_OPS.values(), *vllm_flags.REFUSED.values()]).split()
    names = [row.partition("=")[0].strip("-.").replace("-", "_") for row in rows]
    assert len(names) == len({*names} - ours.keys())


def test_a_yaml_config_is_read_and_the_line_beats_it(tmp_path, refusals):
    (path := tmp_path / "vllm.yaml").write_text(
        "model: a\nport: 1\nserved_model_name: [x, y]\nmax-model-len: 8K\napi-key: k\n"
        "enable-prefix-caching: false\nasync-scheduling: true\nenable-lora: false\n"
        "override-generation-config:\n  top_k: 3\n"
    )
    stored = {"model": "a", "port": 1, "served_model_name": ["x", "y"], "max_model_len": 8192}
    stored |= {"enable_prefix_caching": False, "override_generation_config": '{"top_k": 3}'}
    stored |= {"api_key": ["k"], "enable_lora": False}
    assert read(f"--config {path}")[0] == stored
    given = {"model": "b", "served_model_name": ["z"], "enable_prefix_caching": True}
    line = f"b --served-model-name z --enable-prefix-caching --config {path}"
    assert read(line)[0] == stored | given
    for text, named in [("a: 1\n b: 2", "line 2"), ("- a", "must map"), ("api-key:", "--api-key")]:
        path.write_text(text)
        assert named in refusals(f"m --config {path}")[-1]


@pytest.mark.parametrize(
    ("ours", "flag", "keys"), [(None, "", ("v",)), ("t", "", ("t",)), (None, "--api-key f", ("f",))]
)
def test_vllms_key_guards_a_server_that_has_no_other(ours, flag, keys, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokenloom")
    monkeypatch.setenv("VLLM_API_KEY", "v")
    monkeypatch.delenv("TOKENLOOM_API_KEY", raising=False)
    if ours:
        monkeypatch.setenv("TOKENLOOM_API_KEY", ours)
    assert pick(ServerConfig, with_variables(read(f"m {flag}")[0])).api_key == keys
    assert "VLLM_API_KEY" in caplog.text


@pytest.mark.slow
def test_a_pasted_line_serves(byte_model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "pasted")
    line = """--trust-remote-code -tp 1 --disable-log-requests --swap-space 32 --dtype half
        --distributed-executor-backend mp --max_model_len 0.2k --no-enable-prefix-caching --seed 7
        --gpu-memory-utilization 0.8 --enable-auto-tool-choice --tool-call-parser hermes"""
    with serving(byte_model, tmp_path, *SMALL_FLAGS, *line.split()) as server:
        assert server.http.get("/v1/models").status_code == 401
        client = server.client.with_options(api_key="pasted")
        assert client.completions.create(
            model="m", prompt="a", max_tokens=2
        ).usage.completion_tokens
        log = server.log.read_text()
    for said in "--dtype half is read as", "context 200 tokens", "0.8 has no effect on a CPU":
        assert said in log
