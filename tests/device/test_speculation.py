"""Speculation on whatever JAX finds, with random weights, against the same engine without it."""

import json

import jax
import pytest

from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.llm import layout_of
from tokenloom.engine.runner.backends.backend_selector import backend_named
from tokenloom.engine.tools.doctor.sharding import MODELS
from tokenloom.sampling import SamplingParams

PLATFORM = jax.default_backend()
DENSE = MODELS["dense"][0]
HYBRID = DENSE | {"model_type": "qwen3_5_text", "head_dim": 64}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
NEW_TOKENS = 40
TOLERANCE = 5e-2 if PLATFORM == "tpu" else 2e-3  # a TPU's kernel rounds to bfloat16
# On a card, the larger steps take the second launch of attention.
ROWS, TOKENS = (4, 16) if PLATFORM == "cpu" else (24, 256)
off_a_cpu = pytest.mark.skipif(PLATFORM == "cpu", reason="the engine's tests cover a CPU")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        pytest.param(HYBRID, "draft_model", id="draft_model", marks=off_a_cpu),
        pytest.param(DENSE, "ngram", id="ngram"),
        pytest.param(HYBRID, "mtp", id="mtp", marks=off_a_cpu),
    ],
)
def test_greedy_tokens_are_the_plain_engines_and_nothing_compiles(architecture, method, tmp_path):
    """The plain engine scores the replies, since a near tie could send it down another text."""
    (tmp_path / "config.json").write_text(json.dumps(architecture))
    settings = {"load_format": "dummy", "dtype": "float32", "tensor_parallel_size": 1}
    settings |= {"max_num_seqs": ROWS, "max_num_batched_tokens": TOKENS}
    settings |= {"max_model_len": 1024, "kv_cache_tokens": 32_768}
    speculation = {"method": method, "num_speculative_tokens": 4, "adaptive": False}
    if method == "draft_model":  # the model's own weights, rounded, are often right but not always
        speculation |= {"model": str(tmp_path), "quantization": "int8"}
    prompts = [[*range(row, row + 1 + row * 97 % 700)] for row in range(ROWS + 2)]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, top_logprobs=0)

    with LLM(tmp_path, speculative_config=speculation, **settings) as llm:
        assert layout_of(llm).backend.name == backend_named("auto", 16, PLATFORM).name
        compiled = compilation_count()
        results = llm.generate(prompts[-1:], greedy) + llm.generate(prompts, greedy)
        # A random model seldom repeats itself, so this reply is the one that n-grams can guess.
        only = SamplingParams(max_tokens=NEW_TOKENS, allowed_token_ids=[5], ignore_eos=True)
        assert llm.generate([[5] * 8], only)[0].choices[0].token_ids == [5] * NEW_TOKENS
        assert compilation_count() == compiled
        stats = llm._client.stats()
    assert stats.accepted_tokens < stats.draft_tokens
    assert stats.accepted_tokens or method == "mtp"  # a random head is all but never right

    texts = [result.prompt_token_ids + result.choices[0].token_ids for result in results]
    with LLM(tmp_path, **settings) as llm:
        scored = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=1))
    for result, plain in zip(results, scored, strict=True):
        pairs = zip(result.choices[0].logprobs, plain.prompt_logprobs[-NEW_TOKENS:], strict=True)
        for drawn, expected in pairs:
            assert drawn.logprob == pytest.approx(expected.logprob, abs=TOLERANCE)
            assert expected.logprob > max(expected.top.values()) - TOLERANCE
