"""Adapters on every kind of linear layer, in one batch with the base model, against peft."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.adapters import save_adapter
from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts, slow
from tests.reference import Reference, check_entry
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count

# peft's "all-linear" finds the experts and the routers of only some families by itself.
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PARAMETERS = {
    "gpt_oss": [*EXPERTS, "router.weight"],
    "qwen3_5_moe": [*EXPERTS, "mlp.gate.weight"],
    "gemma4_text": EXPERTS,
}
TABLES = {"gpt2": ["wte", "lm_head"]}
PROMPTS = random_prompts(0, [9, 41, 3, 18, 27])


def check_against(reference, result):
    reference.check_greedy(result)
    expected = reference.logprobs(result.prompt_token_ids)
    for entry, row in zip(result.prompt_logprobs[1:], expected, strict=False):
        check_entry(entry, row)


def adapters_for(family, base, folder):
    everywhere = {"target_parameters": PARAMETERS.get(family)}
    tables = {"target_modules": TABLES.get(family, ["embed_tokens", "lm_head"])}
    return {
        "wide": save_adapter(base, folder / "wide", 1, r=7, use_rslora=True, **everywhere),
        "narrow": save_adapter(base, folder / "narrow", 2, r=2, **everywhere),
        "tables": save_adapter(base, folder / "tables", 3, **tables),
    }


@pytest.mark.parametrize(
    ("family", "backend", "devices"),
    [
        ("llama", "auto", 1),
        *(slow(name, "auto", 1) for name in ("gpt2", "phi3", "gpt_oss", "gemma4_text")),
        *(slow(name, "auto", 4) for name in ("deepseek_v3", "qwen3_next")),
        *(slow(name, "xla", 4) for name in ("llama", "deepseek_v3", "qwen3_5_moe")),
    ],
)
def test_a_mixed_batch_matches_peft(
    family, backend, devices, family_model, one_bucket, tmp_path, caplog
):
    base = Reference(family_model(family))
    references = adapters_for(family, base, tmp_path) | {None: base}
    settings = SMALL | {"attention_backend": backend, "tensor_parallel_size": devices}
    names = ["wide", None, "tables", "narrow", "wide"]
    with LLM(family_model(family), enable_lora=True, max_lora_rank=7, **settings) as llm:
        compiled = compilation_count()
        for name in filter(None, references):
            llm.load_lora(name, tmp_path / name)
        results = llm.generate(PROMPTS, greedy(8, prompt_logprobs=1), lora=names)
        assert compilation_count() == compiled
    assert "FAILED" not in caplog.text
    for name, result in zip(names, results, strict=True):
        check_against(references[name], result)
        if name:
            with pytest.raises(AssertionError):
                check_against(base, result)


@pytest.mark.slow
def test_experts_may_each_have_their_own_modules(family_model, one_bucket, tmp_path):
    """peft saved them so under transformers 4, whose experts were separate linear layers."""
    base = Reference(family_model("mixtral"))
    reference = save_adapter(base, tmp_path, target_modules=["w1", "w2", "w3", "gate"], r=3)
    file, experts, split = tmp_path / "adapter_model.safetensors", 4, {}
    stacked = load_file(file)
    for name in (name.removesuffix("_A.weight") for name in stacked if "lora_A" in name):
        a, b = stacked[f"{name}_A.weight"], stacked[f"{name}_B.weight"]
        layer, _, module = name.partition(".mlp.")
        modules = {"gate": (a, b)} if module == "gate.lora" else {}
        for index in range(0 if modules else experts):
            own = np.split(a, experts)[index], b[:, index::experts]
            names = ("w1", "w3") if "base_layer" in module else ("w2",)
            # The config has twice the alpha only for gate_up_proj, whose rank is twice as high.
            for each, rows in zip(names, np.split(own[1], len(names)), strict=True):
                modules[f"experts.{index}.{each}"] = own[0], rows * len(names)
        for each, pair in modules.items():
            for part, tensor in zip("AB", pair, strict=True):
                key = f"{layer}.block_sparse_moe.{each}.lora_{part}.weight"
                split[key] = np.ascontiguousarray(tensor)
    save_file(split, file)
    with LLM(family_model("mixtral"), lora_modules={"a": tmp_path}, **SMALL) as llm:
        for result in llm.generate(PROMPTS[:2], greedy(8, prompt_logprobs=1), lora="a"):
            check_against(reference, result)
