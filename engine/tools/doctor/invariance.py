"""Whether --batch-invariant gives a request the same bits in any batch, on this host's devices."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ....sampling import SamplingParams
from ...llm import LLM, layout_of
from ...results import Result
from .finding import Check, Finding

# A GPU's libraries choose their kernels by size, so these are not tiny.
_DENSE = {
    "model_type": "mistral",
    "vocab_size": 4099,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "sliding_window": 200,
}
_HYBRID = {name: value for name, value in _DENSE.items() if name != "sliding_window"} | {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "num_experts": 16,
    "num_experts_per_tok": 4,
}
MODELS = {"a window": _DENSE, "linear attention and experts": _HYBRID}
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 1.2},
    {"min_p": 0.01, "logprobs_mode": "processed_logprobs"},
]


def count_differences(llm: LLM, lengths: Sequence[int], new_tokens: int) -> int:
    """How many logprobs are not those of their request alone: in a batch, cached, or scored."""
    prompts = [[5 + (length + 7 * i) % 301 for i in range(length)] for length in lengths]
    common = SamplingParams(max_tokens=new_tokens, ignore_eos=True, top_logprobs=3)
    params = [replace(common, seed=i, **OPTIONS[i % len(OPTIONS)]) for i in range(len(prompts))]

    def sampled(results: list[Result]) -> list[Any]:
        return [result.choices[0].logprobs for result in results]

    alone = [llm.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    expected, cached = sampled(alone), sampled(llm.generate(prompts, params))
    llm.reset_prefix_cache()
    batched = sampled(llm.generate(prompts[::-1], params[::-1]))[::-1]
    pairs = [*zip(expected, cached, strict=True), *zip(expected, batched, strict=True)]
    texts = [result.prompt_token_ids + result.choices[0].token_ids for result in alone]
    scored = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=3))
    for own, drawn, result in zip(params, expected, scored, strict=True):
        if own.logprobs_mode is None:
            pairs.append((drawn, (result.prompt_logprobs or [])[-new_tokens:]))
    return sum(a != b for first, second in pairs for a, b in zip(first, second, strict=True))


def _compare(architecture: dict[str, Any]) -> Finding:
    with LLM(
        "doctor",
        architecture=json.dumps(architecture),
        load_format="dummy",
        dtype="bfloat16",
        batch_invariant=True,
        max_num_seqs=8,
        max_model_len=1536,
        kv_cache_tokens=4096,
    ) as llm:
        count = count_differences(llm, [1, 1100, 37, 250, 9, 130], new_tokens=24)
        used = layout_of(llm)
    measure = f"{used.mesh.size} x {type(used.backend).__name__}, logprobs that differ in any bit"
    return Finding(measure, count, 0)


def checks() -> Iterator[Check]:
    for name, model in MODELS.items():
        yield f"batch invariance: {name}", functools.partial(_compare, model)
