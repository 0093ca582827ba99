"""The whole engine on whatever JAX finds, with random weights and NumPy for a reference."""

import json

import jax
import pytest

from tests.device.test_attention import needs_triton
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.kernels.cpu import build
from tokenloom.engine.runner.backends import backend_selector
from tokenloom.engine.tools.doctor import report, sampler
from tokenloom.engine.tools.doctor.sharding import MODELS
from tokenloom.sampling import SamplingParams


@pytest.mark.slow
def test_the_doctor_finds_nothing_wrong():
    lines = []
    failed = report.examine(lines.append)
    assert not failed, "\n".join(lines)
    kernels = {"cpu": 5 if build.find_compiler() else 0, "gpu": 4, "tpu": 2}
    assert sum(line.startswith("ok") for line in lines) == 11 + kernels[jax.default_backend()]
    assert f"jax {jax.__version__}" in lines[1]


@pytest.mark.slow
def test_the_doctor_finds_a_sampler_that_drops_an_option(monkeypatch):
    def forgetful(**options):
        return SamplingParams(**options | {"top_p": None})

    monkeypatch.setattr(sampler, "SamplingParams", forgetful)
    for part in report.kernels, report.invariance:
        monkeypatch.setattr(part, "checks", list)
    monkeypatch.setattr(report.sharding, "checks", lambda: [("broken", lambda: 1 / 0)])
    lines = []
    assert report.examine(lines.append) == 2
    assert [line.split()[0] for line in lines[-3:]] == ["FAILED", "ok", "FAILED"]


@pytest.mark.slow
@needs_triton
def test_the_doctor_fails_an_engine_that_fell_back_from_its_kernels(monkeypatch):
    def on_a_gpu(name, *others, named=backend_selector.backend_named):
        return named("gpu" if name == "auto" else name, *others)

    for module in backend_selector, report.sharding:
        monkeypatch.setattr(module, "backend_named", on_a_gpu)
    monkeypatch.setattr(backend_selector, "error_in_tolerances", lambda *_: 2.0)
    _, check = next(report.sharding.checks())
    with pytest.raises(RuntimeError, match="a kernel failed its check"):
        check()


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="the engine's tests cover a CPU")
def test_a_crowd_uses_the_kernel_compiles_nothing_and_changes_no_seeded_token():
    architecture = json.dumps(MODELS["dense"][0])
    settings = {"dtype": "float32", "max_model_len": 2048, "kv_cache_tokens": 16_384}
    with LLM("tiny", architecture=architecture, load_format="dummy", **settings) as llm:
        backend = llm._engine.layout.backend
        assert backend.name == jax.default_backend()
        compiled = compilation_count()
        params = SamplingParams(seed=1, top_k=40, top_p=0.9, presence_penalty=1, max_tokens=12)
        prompts = [[index] * (1 + index * 7 % 1500) for index in range(300)]
        alone = [llm.generate([prompt], params)[0].choices for prompt in prompts[::60]]
        assert [result.choices for result in llm.generate(prompts, params)[::60]] == alone
        assert compilation_count() == compiled
