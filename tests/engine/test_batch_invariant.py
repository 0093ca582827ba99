"""--batch-invariant on the XLA backend, on a mesh, and in the GPU kernels' interpreter.

tests/engine/tpu/test_engine.py has the TPU's, and test_same_bits.py the CPU kernels.
"""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from tests import families
from tests.adapters import save_adapter
from tests.conftest import REAL_MODEL, SMALL
from tests.engine.helpers import greedy, random_prompts, running_out_of_pages, slow
from tests.engine.invariance_checks import differing_cuts
from tests.engine.runner.test_backends import needs_triton
from tests.reference import Reference
from tokenloom.engine import LLM
from tokenloom.engine.attention.gpu import NARROW, GpuAttention
from tokenloom.engine.attention.self_test import Case
from tokenloom.engine.config import Numerics
from tokenloom.engine.distributed.sharding import AXIS, REPLICATED, SHARDED, all_reduce_products
from tokenloom.engine.runner.backends import backend_selector
from tokenloom.engine.tools.doctor.invariance import count_differences

pytestmark = pytest.mark.optimised  # the optimiser is what would round each shape differently
INVARIANT = SMALL | {"batch_invariant": True, "attention_backend": "xla"}
LENGTHS = [1, 290, 37, 70, 9]  # the longest spans two blocks of keys
PROMPTS = random_prompts(0, [21, 60, 3, 44])


def logprobs_of(results):
    return [result.choices[0].logprobs for result in results]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"dtype": "bfloat16"}),
        slow("llama", {"tensor_parallel_size": 4}),
        slow("gpt_oss", {"tensor_parallel_size": 4, "quantization": "int8"}),
        slow("deepseek_v3", {"tensor_parallel_size": 2, "dtype": "bfloat16"}),
        slow("qwen3_5_moe", {"tensor_parallel_size": 4}),
    ],
    ids=str,
)
def test_in_any_batch_chunk_and_cache_and_scored(family, settings, family_model):
    with LLM(family_model(family), **INVARIANT | settings) as llm:
        assert count_differences(llm, LENGTHS, new_tokens=12) == 0
        results = llm.generate(PROMPTS, greedy(20))
        with running_out_of_pages(llm):
            assert logprobs_of(llm.generate(PROMPTS, greedy(20))) == logprobs_of(results)
    if "dtype" not in settings and "quantization" not in settings:
        for result in results:
            Reference(family_model(family)).check_greedy(result)


@pytest.mark.slow
def test_without_the_flag_the_same_check_fails(family_model):
    settings = INVARIANT | {"batch_invariant": False, "max_num_batched_tokens": 8}
    with LLM(family_model("gemma2"), **settings) as llm:
        assert count_differences(llm, LENGTHS[2:], new_tokens=12) > 0


@pytest.mark.slow
def test_smaller_steps_speculation_and_an_adapters_slot_change_no_bit(
    byte_model, byte_reference, tmp_path
):
    references = {name: save_adapter(byte_reference, tmp_path / name, ord(name)) for name in "ab"}
    settings = INVARIANT | {"lora_modules": {name: tmp_path / name for name in references}}
    names, prompts = ["a", None, "b", "a"], [prompt[:9] * 5 for prompt in PROMPTS]
    with LLM(byte_model, **settings) as llm:
        expected = llm.generate(prompts, greedy(30), lora=names)
    references["b"].check_greedy(expected[2])
    settings |= {"max_num_batched_tokens": 11, "max_num_seqs": 3}
    with LLM(
        byte_model, **settings, speculative_config={"method": "ngram", "adaptive": False}
    ) as llm:
        llm.generate("a", lora="b")
        assert logprobs_of(llm.generate(prompts, greedy(30), lora=names)) == logprobs_of(expected)
        assert llm._client.stats().draft_tokens


def test_devices_terms_are_added_in_their_order_in_every_row():
    rng = np.random.default_rng(0)
    terms = (rng.normal(size=(8, 13, 5)) * 10.0 ** rng.integers(-3, 4, (8, 13, 5))).astype(
        "float32"
    )
    numerics, mesh = Numerics("float32", "cpu", batch_invariant=True), Mesh(jax.devices(), (AXIS,))
    summed = jax.shard_map(
        lambda own: all_reduce_products(own[0], numerics),
        **{"mesh": mesh, "in_specs": SHARDED, "out_specs": REPLICATED, "check_vma": False},
    )
    assert np.array_equal(jax.jit(summed)(terms), np.cumsum(terms, axis=0)[-1])
    assert not np.array_equal(np.cumsum(terms, axis=0)[-1], np.cumsum(terms[::-1], axis=0)[-1])


@pytest.mark.real_model
def test_on_real_weights_in_bfloat16():
    settings = {"dtype": "bfloat16", "attention_backend": "xla", "tensor_parallel_size": 1}
    with LLM(
        REAL_MODEL, batch_invariant=True, max_model_len=512, max_num_seqs=4, **settings
    ) as llm:
        assert count_differences(llm, [1, 70, 37, 9], new_tokens=6) == 0


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("window", [None, 100])
def test_the_gpus_attention_in_its_interpreter(window):
    case = Case(4, 2, 32, "float32", window)
    backend = GpuAttention(16, interpret=True, narrow=NARROW._replace(blocks=8))
    assert differing_cuts(replace(backend, batch_invariant=True), case, 300) == 0
    assert differing_cuts(backend, case, 300) > 0 or window


@pytest.mark.slow
@needs_triton
def test_an_engine_on_the_gpus_kernels_in_their_interpreter(byte_model, tmp_path, monkeypatch):
    """Its layers have linear attention, attention and experts."""
    monkeypatch.setattr(backend_selector, "_first_fault", lambda *_, **__: None)  # it takes minutes
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.save(tmp_path, "qwen3_next", byte_model, **layers)
    with LLM(model, **INVARIANT | {"attention_backend": "gpu", "kv_cache_tokens": 512}) as llm:
        assert llm._engine.layout.backend.name == "gpu"
        assert count_differences(llm, [1, 70, 9], new_tokens=3) == 0
        Reference(model).check_greedy(*llm.generate(PROMPTS[:1], greedy(2)))
