import json

import pytest
import torch
import transformers

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts
from tests.reference import Reference, check_entry
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.models.registry import FAMILIES, identify


def check_against_transformers(llm, reference, prompts):
    """Through chunked prefill, paged decode, and then the prefix cache."""
    for result in llm.generate(prompts, greedy(prompt_logprobs=2)):
        reference.check_greedy(result)
        rows = reference.logprobs(result.prompt_token_ids)
        for entry, row in zip(result.prompt_logprobs[1:], rows, strict=False):
            check_entry(entry, row)
    again = llm.generate([[*prompt, 7, 8] for prompt in prompts], greedy())
    assert again[-1].cached_tokens > 4 * families.WINDOW
    for result in again:
        reference.check_greedy(result)


def test_every_family_has_a_checkpoint():
    assert {family.model_type for family in FAMILIES.values()} == families.CONFIGS.keys()


@pytest.mark.parametrize("family", families.CONFIGS)
def test_a_family_matches_transformers(family, family_model, one_bucket, caplog):
    model = family_model(family)
    with LLM(model, **SMALL) as llm:
        check_against_transformers(llm, Reference(model), random_prompts(0, [1, 8, 30, 200]))
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_files_are_read_exactly(dtype, byte_model, tmp_path, one_bucket):
    model = families.save(tmp_path, "mixtral", byte_model, dtype)
    with LLM(model, **SMALL) as llm:
        check_against_transformers(llm, Reference(model), random_prompts(0, [50]))


@pytest.mark.real_model
def test_real_gpt2_weights(one_bucket):
    reference = Reference("distilbert/distilgpt2")
    text = "The lighthouse keeper counted 412 ships that winter, and wrote each name in a book. "
    prompts = [reference.tokenizer.encode(text * times) for times in (1, 5)]
    with LLM("distilbert/distilgpt2", **SMALL, kv_cache_tokens=1024) as llm:
        check_against_transformers(llm, reference, prompts)


SIZES = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 30, "vocab_size": 100}
SIZES |= {"num_attention_heads": 32}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
GEMMA3 = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 1024}


@pytest.mark.parametrize(
    ("family", "old"),
    [
        *((family, SIZES) for family in families.CONFIGS if family not in ("gemma3", "gpt2")),
        ("llama", SIZES | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", SIZES | {"rope_theta": 1e6, "rope_scaling": YARN, "use_sliding_window": True}),
        ("qwen3_moe", SIZES | {"num_experts": 16, "decoder_sparse_step": 2}),
        ("gemma3_text", GEMMA3 | {"rope_local_base_freq": 99.0, "sliding_window_pattern": 3}),
        ("gemma3", {"text_config": GEMMA3 | {"hidden_size": 2560, "num_hidden_layers": 34}}),
        ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 100}),
    ],
)
def test_an_old_or_sparse_config_means_what_transformers_makes_of_it(family, old):
    new = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(old))).to_dict()
    assert identify(old | {"model_type": family}) == identify(new)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("llama", {"quantization": {"bits": 4}}, "quantization"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_value_that_would_change_the_numbers_is_refused_by_name(family, change, named):
    with pytest.raises(StartupError, match=named):
        identify(families.CONFIGS[family] | change | {"model_type": family})
