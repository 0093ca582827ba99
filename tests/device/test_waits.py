"""The host never waits for a GPU within a step. `make compile-h100` checks this with no card."""

import json

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.device.test_attention import PLATFORM, needs_triton
from tests.device.test_speculation import HYBRID
from tests.thunks import callbacks, check_that_nothing_waits, every_program
from tokenloom.engine import LLM
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.llm import layout_of
from tokenloom.engine.tools.doctor.sharding import MODELS
from tokenloom.engine.tools.plan.offline import layout_for
from tokenloom.engine.tools.plan.targets import Target

pytestmark = pytest.mark.slow


@pytest.fixture(params=[*MODELS, "speculation"])
def settings(request):
    architecture, quantization = MODELS.get(request.param, (HYBRID, None))
    return {
        "speculative_config": None if request.param in MODELS else {"method": "mtp"},
        "model": "tiny",
        "architecture": json.dumps(architecture | {"vocab_size": 128_256}),
        "quantization": quantization,
        "load_format": "dummy",
        "max_num_seqs": 8,
        "max_num_batched_tokens": 128,
        "kv_cache_tokens": 1024,
    }


@pytest.fixture
def no_compilation_cache():
    """XLA dumps no thunks for a program that it loads from the cache."""
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()


@pytest.mark.skipif(PLATFORM != "gpu", reason="needs a GPU")
def test_no_program_waits_on_this_card(settings, no_compilation_cache):
    with LLM(**settings) as llm:
        layout = layout_of(llm)
    check_that_nothing_waits(layout)


@needs_triton
@pytest.mark.skipif(PLATFORM != "cpu", reason="CPU devices stand in for the cards")
def test_only_the_xla_backend_lowers_for_a_gpu_with_a_loop_or_a_callback(settings):
    def may_wait(program):
        lowered = program.lower(lowering_platforms=("cuda",))
        return "stablehlo.while" in lowered.as_text() or callbacks(lowered)

    def programs(backend):
        config = EngineConfig(**settings, attention_backend=backend)
        return every_program(layout_for(config, Target.named("h100-2"), jax.devices()[:2]))

    assert callbacks(jax.jit(lambda x: jax.debug.callback(print, x)).lower(1))
    assert any(map(may_wait, programs("xla")))
    assert not any(map(may_wait, programs("auto")))
