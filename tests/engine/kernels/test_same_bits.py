"""On the CPU kernels, a request's tokens and its logprobs' bits depend only on the request."""

import dataclasses
import random

import pytest
import torch

from tests import families
from tests.conftest import REAL_MODEL
from tests.engine.helpers import needs_cpu_kernels, random_prompts, running_out_of_pages, slow
from tokenloom.engine import LLM
from tokenloom.engine.kernels.cpu import build
from tokenloom.engine.runner import memory
from tokenloom.sampling import SamplingParams

# The optimiser is what would round XLA's share of the work differently in each bucket.
pytestmark = [needs_cpu_kernels, pytest.mark.optimised]
FORMATS = {
    "auto": {},
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "float32", "quantization": "int8"},
}
CHOICES = {
    "temperature": [0, 0.7, 1.3],
    "top_k": [0, 3, 100],
    "top_p": [1, 0.6, 0.95],
    "min_p": [0, 0.02],
    "repetition_penalty": [1, 1.3],
    "frequency_penalty": [0, 0.37],
    "presence_penalty": [0, -0.4],
    "logit_bias": [{}, {20: 2.5, 21: -100}],
    "logprobs_mode": ["raw_logprobs", "raw_logprobs", "processed_logprobs"],
}
# Every other tiny config has the layers of one of these, under other names.
LATER_FAMILIES = (
    *("qwen3_5_moe", "qwen3_next", "gemma4", "gemma4_text", "gpt_oss", "deepseek_v3", "glm4_moe"),
    *("phi3", "granite", "smollm3", "mistral3", "glm4", "olmo3"),
)


@pytest.fixture(autouse=True)
def usual_threads_afterwards():
    yield
    build.load().tokenloom_set_threads(build.thread_count())


def exactly(entries):
    return [
        (
            entry.token_id,
            entry.logprob.hex(),
            [(id, value.hex()) for id, value in entry.top.items()],
        )
        for entry in entries
    ]


def check_same_bits(model, settings, seed, count, new_tokens, devices=1):
    rng = random.Random(seed)
    # The longest spans two of attention's segments, and another crosses into its second.
    prompts = random_prompts(seed, [1, 125, 270, *(rng.randint(2, 200) for _ in range(count - 3))])
    params = [
        SamplingParams(
            **{name: rng.choice(values) for name, values in CHOICES.items()},
            **{
                "seed": rng.randrange(99),
                "max_tokens": new_tokens,
                "ignore_eos": True,
                "top_logprobs": 5,
            },
        )
        for _ in prompts
    ]

    def run(llm, order):
        build.load().tokenloom_set_threads(rng.choice([2, 3, 7]))
        results = llm.generate([prompts[i] for i in order], [params[i] for i in order])
        assert [exactly(r.choices[0].logprobs) for r in results] == [expected[i] for i in order]
        return results

    roomy = {"max_num_batched_tokens": 288, "kv_cache_tokens": 4096, "tensor_parallel_size": 1}
    with LLM(model, **settings, **roomy, max_num_seqs=16) as llm:
        build.load().tokenloom_set_threads(1)
        alone = [llm.generate([p], [each])[0] for p, each in zip(prompts, params, strict=True)]
        assert not any(result.cached_tokens for result in alone)
        expected = [exactly(result.choices[0].logprobs) for result in alone]
        assert any(r.cached_tokens for r in run(llm, rng.choices(range(count), k=16)))
        texts = [p + r.choices[0].token_ids for p, r in zip(prompts, alone, strict=True)]
        scored = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=5))
        raw = [i for i in range(count) if params[i].logprobs_mode == "raw_logprobs"]
        # LongRoPE scores all of a long text with other frequencies than its start was written with.
        switch = llm._engine.layout.limits.rotary_switch or 0
        raw = [i for i in raw if not len(prompts[i]) <= switch < len(texts[i])]
        assert raw
        for i in raw:
            assert exactly(scored[i].prompt_logprobs[-new_tokens:]) == expected[i]

    cramped = {"max_num_batched_tokens": rng.randint(17, 60), "block_size": rng.choice([1, 4, 12])}
    cramped |= {"kv_cache_tokens": 300, "max_num_seqs": 4, "tensor_parallel_size": devices}
    with LLM(model, **settings, **cramped, enable_prefix_caching=False) as llm:
        run(llm, rng.sample(range(count), count))
        crowd = random_prompts(seed, [60, 55, 50])
        longer = dataclasses.replace(params[1], max_tokens=100)
        (first,) = llm.generate(prompts[:1], longer)
        with running_out_of_pages(llm, every=11):
            *_, last = llm.generate(crowd + prompts[:1], longer)
        assert exactly(last.choices[0].logprobs) == exactly(first.choices[0].logprobs)


@pytest.mark.parametrize(
    ("family", "format", "devices"),
    [
        ("llama", "auto", 1),
        slow("gemma2", "bfloat16", 1),
        slow("gemma3_text", "int8", 1),
        slow("gpt2", "int8", 4),
        slow("qwen3_moe", "float32", 8),
        slow("mixtral", "int8", 1),
        *(slow(family, "auto", 4) for family in LATER_FAMILIES),
    ],
)
def test_in_any_batch_chunk_cache_and_mesh_on_any_threads(
    family, format, devices, byte_model, tmp_path, monkeypatch
):
    if family in LATER_FAMILIES:  # three buckets compile in half the time
        monkeypatch.setattr(memory, "_buckets", lambda _, limit: (1, min(16, limit // 2), limit))
    model = families.save(tmp_path, family, byte_model, torch.bfloat16)
    check_same_bits(model, FORMATS[format], family, count=10, new_tokens=20, devices=devices)


@pytest.mark.real_model
@pytest.mark.parametrize("format", ["auto", "int8"])
def test_on_real_weights(format):
    check_same_bits(REAL_MODEL, FORMATS[format], seed=1, count=5, new_tokens=8)
