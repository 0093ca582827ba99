import json
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.compiled import check_two_layers
from tests.engine.helpers import run_in_process
from tests.real_shapes import FAMILIES, SPECULATION, TRAINING, widened
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.models.registry import identify
from tokenloom.engine.models.tensors import specs, weight_groups
from tokenloom.engine.runner.memory import choose_page_size
from tokenloom.engine.tools.plan.offline import compile_step, layout_for
from tokenloom.engine.tools.plan.targets import Target
from tokenloom.server.cli.config_file import read_config, shipped_configs

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the TPU compiler")
# Compiles in half the time. The schedule differs, but not the operations or the buffers shared.
QUICK = {"JAX_EXEC_TIME_OPTIMIZATION_EFFORT": "-1.0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
BILLIONS = {  # of parameters, from the model cards
    "Qwen/Qwen3-4B": 4.0,
    "Qwen/Qwen3-32B": 32.8,
    "Qwen/Qwen3-30B-A3B": 30.5,
    "Qwen/Qwen3.5-35B-A3B": 34.7,  # the text half of 35
    "google/gemma-3-27b-it": 27.0,
    "google/gemma-4-31B-it": 30.7,
    "openai/gpt-oss-120b": 116.8,
    "meta-llama/Llama-3.1-8B-Instruct": 8.0,
    "meta-llama/Llama-3.3-70B-Instruct": 70.6,
}


@pytest.fixture(scope="module")
def compiler():
    """A process for each kind of chip, since libtpu has crashed on going from one to another."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        yield defaultdict(lambda: stack.enter_context(ProcessPoolExecutor(1, spawn)))


@pytest.mark.slow
@needs_libtpu
@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_compiles_to_a_sound_program(name, compiler, monkeypatch):
    for variable, value in QUICK.items():
        monkeypatch.setenv(variable, value)
    compiler[name.partition("-")[0]].submit(check_two_layers, name).result()


@pytest.mark.slow
def test_every_shipped_config_lowers_for_its_slice_at_full_depth():
    names = [*shipped_configs(), "v6e-4-qwen3-30b-a3b:int8"]
    command = sys.executable, "-m", "tests.lowered", *names
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert run.stdout.split() == names, run.stderr


@pytest.mark.slow
def test_every_family_and_feature_lowers_for_a_tpu_at_real_shapes():
    names = [*FAMILIES, *SPECULATION, *TRAINING]
    command = sys.executable, "-m", "tests.lowered", *names
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert run.stdout.split() == names, run.stderr


def test_the_search_for_a_widened_matrix_finds_one():
    weight = jax.ShapeDtypeStruct((2048, 2048), "float8_e4m3fn")
    assert widened(jax.jit(lambda w: w.astype("bfloat16").sum(1)).lower(weight).as_text())


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_architecture_has_its_models_size(name):
    config = read_config(name)
    _, arch = identify(json.loads(config["architecture"]))
    shapes = [
        spec.shape for block in weight_groups(arch) for spec in specs(arch, block.kind).values()
    ]
    assert round(sum(map(math.prod, shapes)) / 1e9, 1) == BILLIONS[config["model"]]


def plan(*flags):
    command = sys.executable, "-m", "tokenloom.server", "plan", "--json", *flags
    environment = os.environ | QUICK | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    return run.returncode, json.loads(run.stdout), run.stderr


@pytest.mark.slow
@needs_libtpu
def test_a_plan_adds_up_at_full_depth_and_flags_beat_the_file():
    status, report, _ = plan("--config=v6e-1-llama-3.1-8b", "--max-num-seqs=8")
    assert not report["estimate"]
    assert (status, report["fits"], report["settings"]["max_num_seqs"]) == (0, True, 8)
    memory = report["bytes_per_device"]
    assert memory["weights"] == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert memory["cache"] == pytest.approx(report["cache_tokens"] * 32 * 2 * 8 * 128 * 2, rel=1e-2)
    assert 0 < memory["temporaries"] < memory["headroom"] < 0.2 * memory["total"]
    assert 0 < memory["other"] < 1e9
    assert report["decode_ceiling"][0]["tokens_per_second"] == pytest.approx(1640 / 15.14, abs=1)


@pytest.mark.slow
@needs_libtpu
def test_a_model_that_cannot_fit_fails_and_says_what_to_change():
    status, report, log = plan("--config=v6e-8-llama-3.3-70b", "--target=v5e-8")
    assert (status, report["fits"]) == (1, False)
    assert "--quantization int8" in log


@pytest.fixture
def estimate(monkeypatch, capsys):
    """Runs `plan` as on a machine that has no compiler, and returns what it prints."""
    monkeypatch.setattr(Target, "has_compiler", lambda _: False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    platforms = jax.config.jax_platforms
    jax.devices()  # or `plan` would leave this process with only a CPU

    def run(*flags):
        run_in_process("plan", *flags)
        return capsys.readouterr().out

    yield run
    jax.config.update("jax_platforms", platforms)


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_fits_its_slice_by_the_estimate(name, estimate):
    config, report = read_config(name), json.loads(estimate(f"--config={name}", "--json"))
    assert (report["fits"], report["estimate"]) == (True, True)
    assert report["settings"]["max_model_len"] == config["max_model_len"]
    devices, memory = report["settings"]["tensor_parallel_size"], report["bytes_per_device"]
    replicas = report["settings"]["data_parallel_size"]
    assert devices * replicas == int(name.split("-")[1]) // (2 if name.startswith("v5p") else 1)
    width = 1 if config.get("quantization") else 2
    weights = width * BILLIONS[config["model"]] * 1e9
    if "gpt-oss" in name:  # 114.7 billion are experts in 4.25 bits, in shards padded to a TPU's 128
        weights += 114.7e9 * (4.25 / 8 * 768 / 720 - 2)
    assert memory["weights"] * devices == pytest.approx(weights, rel=0.03)
    assert 0.1 * memory["total"] < memory["headroom"] < 0.2 * memory["total"]


def test_the_config_with_replicas_has_a_higher_ceiling_than_without(estimate):
    shipped, one, whole = (
        json.loads(estimate("--config=v5e-8-llama-3.1-8b", "--json", *flags))
        for flags in ([], ["--data-parallel-size=1"], ["--tensor-parallel-size=8"])
    )
    assert one == whole
    two, one = shipped["decode_ceiling"][-1], one["decode_ceiling"][-1]
    assert (two["rows"], one["rows"]) == (512, 256)
    assert two["with_all_reduces"] > 1.05 * one["with_all_reduces"]
    # 64 all-reduces of 256 x 4,096 values of 2 bytes. Each chip sends 2 x 7/8 of them, at 200 GB/s.
    sending = 256 / one["with_all_reduces"] - 256 / one["tokens_per_second"]
    assert sending == pytest.approx(64 * 256 * 4096 * 2 * 1.75 / 200e9, rel=0.01)


def test_freeing_windows_gives_gemma_3_room_for_four_times_as_many_long_requests(estimate):
    report = json.loads(estimate("--config=v6e-4-gemma-3-27b", "--json"))
    whole_context = 32_768 * 62 * 2 * 16 * 128 * 2
    without_windows = 4 * report["bytes_per_device"]["cache"] / whole_context
    assert report["requests_at_max_model_len"] >= 4 * without_windows


def test_an_fp8_cache_holds_twice_the_tokens(estimate):
    usual, fp8 = (
        json.loads(estimate("--config=v6e-1-llama-3.1-8b", "--json", f"--kv-cache-dtype={dtype}"))
        for dtype in ("auto", "fp8")
    )
    assert fp8["cache_tokens"] == pytest.approx(2 * usual["cache_tokens"], rel=1e-2)


LLAMA_LAYER = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8}
LLAMA_LAYER |= {"num_attention_heads": 32, "max_position_embeddings": 131_072}
SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
HEAD = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 1}
HEAD |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32_000}
# Rows of 4,096: fc, the double-width q, k and v, the output, the MLP and the LM head.
HEAD_ROWS = 3 * 4096 + 2 * (4096 + 2 * 1024) + 4096 + 3 * 14_336 + 32_000


@pytest.mark.parametrize(
    ("method", "config", "parameters", "token_bytes"),
    [
        ("draft_model", SMALL_LLAMA | {"tie_word_embeddings": True}, 1.236e9, 16 * 2 * 8 * 64 * 2),
        ("eagle3", HEAD, 4096 * HEAD_ROWS, 2 * 8 * 128 * 2),
    ],
)
def test_a_drafter_takes_its_memory_from_the_cache(
    method, config, parameters, token_bytes, tmp_path, estimate
):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_LAYER | config))
    flags = "--config=v6e-1-llama-3.1-8b", "--target=h100"
    drafting = f"--spec-method={method}", f"--spec-model={tmp_path}"
    plain, report = (json.loads(estimate(*flags, *more, "--json")) for more in ((), drafting))
    memory, before, tokens = (
        *(r["bytes_per_device"] for r in (report, plain)),
        report["cache_tokens"],
    )
    assert (report["fits"], memory["weights"]) == (True, before["weights"])
    assert memory["drafter_weights"] == pytest.approx(2 * parameters, rel=1e-3)
    assert memory["drafter_cache"] == pytest.approx(tokens * token_bytes, rel=1e-3)
    assert memory["cache"] == pytest.approx(tokens * 32 * 2 * 8 * 128 * 2, rel=1e-3)
    assert 0 <= memory["headroom"] - before["headroom"] < 0.5e9
    assert f"speculative_method      {method}" in estimate(*flags, *drafting)


def test_an_estimate_says_that_it_is_one_and_what_would_compile(estimate, caplog):
    text = estimate("--config=v6e-1-llama-3.1-8b", "--target=h100")
    assert text.splitlines()[0].endswith("on h100: fits (an estimate)")
    assert "not compiled" in text
    assert "`cuda` extra" in caplog.text


def test_an_estimate_fails_a_model_that_cannot_fit(estimate, capsys):
    with pytest.raises(SystemExit, match="--quantization int8"):
        estimate("--config=v6e-8-llama-3.3-70b", "--target=v5e-8", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["fits"], report["estimate"]) == (False, True)


@pytest.mark.parametrize(("target", "total"), [("h100", 85e9), ("v6e-1", 33.5e9)])
@pytest.mark.parametrize("share", [None, 0.7, 0.98])
def test_the_weights_and_the_cache_take_nearly_all_of_the_share(target, total, share, estimate):
    flags = [f"--gpu-memory-utilization={share}"] * bool(share)
    text = estimate("--config=v6e-1-llama-3.1-8b", f"--target={target}", "--json", *flags)
    report = json.loads(text)
    used = 2 * 8.03e9 + report["cache_tokens"] * 32 * 2 * 8 * 128 * 2
    assert 1e9 < (share or 0.9) * total - used < 3.5e9


def test_a_large_batch_takes_its_temporaries_from_the_cache(estimate):
    flags = "--config=v6e-1-llama-3.1-8b", "--target=h100", "--max-num-batched-tokens=65536"
    memory = json.loads(estimate(*flags, "--json"))["bytes_per_device"]
    assert memory["temporaries"] > 65_536 * 2 * 14_336 * 4  # the MLP's first product, in float32
    assert memory["headroom"] > 0


def test_a_tied_configs_stored_head_is_counted(byte_model, tmp_path, estimate):
    folder = shutil.copytree(byte_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]

    def weights():
        text = estimate(folder, "--target=v6e-1", "--json")
        return json.loads(text)["bytes_per_device"]["weights"]

    save_file(tensors | {"lm_head.weight": np.ones_like(embedding)}, folder / "model.safetensors")
    with_a_head = weights()
    (folder / "model.safetensors").unlink()
    assert with_a_head - weights() == 2 * embedding.size


@pytest.mark.parametrize(
    ("installed", "compiles"),
    [
        (["jax", "triton"], []),
        (["jax_cuda13_pjrt", "libtpu"], ["v6e-1"]),
        (["jax_cuda13_pjrt", "triton"], ["h100"]),
    ],
)
def test_a_target_is_compiled_only_with_the_whole_of_its_extra(installed, compiles, monkeypatch):
    found = [SimpleNamespace(name=name) for name in installed]
    monkeypatch.setattr("importlib.metadata.distributions", lambda: found)
    assert [name for name in ("v6e-1", "h100") if Target.named(name).has_compiler()] == compiles


def test_an_unknown_target_is_refused_with_those_known():
    with pytest.raises(SystemExit, match=r"'v6e-3'.*v6e-1\|4\|8"):
        run_in_process("plan", "--config=v6e-1-llama-3.1-8b", "--target=v6e-3")


@pytest.mark.parametrize(
    ("slots", "context", "size"),
    [(256, 32_768, 64), (256, 131_072, 256), (1024, 9000, 128), (2048, 64, 0)],
)
def test_a_tpus_pages_grow_until_their_table_fits_its_scalar_memory(slots, context, size):
    config = EngineConfig(model="m", max_num_seqs=slots, max_model_len=context)
    _, arch = identify({"model_type": "gemma3_text"})
    with nullcontext() if size else pytest.raises(StartupError, match="--max-num-seqs"):
        assert choose_page_size(config, arch, "tpu") == size


def test_a_kernel_that_does_not_compile_ends_a_plan_with_its_reason(monkeypatch):
    pytest.importorskip("triton")

    def refuse(*_):
        raise ValueError("ptxas is missing\nand more")

    monkeypatch.setattr("tokenloom.engine.kernels.gpu.launch.ptx_for", refuse)
    settings = read_config("v6e-1-llama-3.1-8b")
    del settings["slice"]
    config = EngineConfig(**settings, load_format="dummy")
    layout = layout_for(config, Target.named("h100"), jax.devices()[:1])
    with pytest.raises(StartupError, match=r"^a kernel does not compile \(ptxas is missing\)$"):
        compile_step(layout)
