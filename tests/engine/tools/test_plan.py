import json
import math
import multiprocessing
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.compiled import check_two_layers
from tests.engine.helpers import run_in_process
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.models.registry import identify
from tokenloom.engine.models.tensors import specs, weight_groups
from tokenloom.engine.runner.memory import choose_page_size
from tokenloom.server.cli.config_file import read_config, shipped_configs

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs the TPU compiler")
# Compiles in half the time. The schedule differs, but not the operations or the buffers shared.
QUICK = {"JAX_EXEC_TIME_OPTIMIZATION_EFFORT": "-1.0", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
BILLIONS = {  # of parameters, from the model cards
    "Qwen/Qwen3-4B": 4.0,
    "Qwen/Qwen3-32B": 32.8,
    "Qwen/Qwen3-30B-A3B": 30.5,
    "google/gemma-3-27b-it": 27.0,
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
    command = sys.executable, "-m", "tests.lowered", *shipped_configs()
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert run.stdout.split() == list(shipped_configs()), run.stderr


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
