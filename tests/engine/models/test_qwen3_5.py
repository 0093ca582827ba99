"""What the published Qwen3.5 checkpoints have, beyond the tiny ones of test_families.py."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts
from tests.reference import Reference
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.models.registry import identify

SIZES = {"hidden_size": 256, "num_hidden_layers": 8, "num_attention_heads": 16, "vocab_size": 100}


@pytest.mark.slow
def test_stacked_experts_load_and_the_drafting_head_is_left_in_silence(
    byte_model, tmp_path, one_bucket, caplog
):
    model = families.save(tmp_path, "qwen3_5_moe", byte_model)
    reference = Reference(model)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(model).state_dict()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in whole
    for file in model.glob("model*.safetensors*"):
        file.unlink()
    save_file(whole | {"mtp.fc.weight": torch.ones(4, 4)}, model / "model.safetensors")
    with LLM(model, **SMALL) as llm:
        reference.check_greedy(llm.generate(random_prompts(0, [50]), greedy())[0])
    assert "no use for" not in caplog.text


def test_the_tiny_models_state_matters_over_tens_of_tokens(byte_model, tmp_path):
    """With no full attention, only the state carries a token further than the convolutions do."""
    linear = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
    folder = families.save(tmp_path, "qwen3_5_text", byte_model, **linear)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    (prompt,) = random_prompts(0, [50])
    one, other = model(torch.tensor([[3, *prompt], [4, *prompt]]), use_cache=False).logits[:, -1]
    assert (one - other).abs().max() > 0.02


@pytest.mark.parametrize(
    ("family", "old"),
    [
        ("qwen3_5_text", SIZES | {"intermediate_size": 64}),
        ("qwen3_5_moe_text", SIZES | {"full_attention_interval": 3}),
        ("qwen3_5_moe", {"text_config": SIZES}),
        ("qwen3_5_moe", {"text_config": SIZES | {"tie_word_embeddings": True}}),
        ("qwen3_next", SIZES | {"rope_theta": 1e7, "rope_scaling": None, "decoder_sparse_step": 2}),
    ],
)
def test_a_sparse_config_means_what_transformers_makes_of_it(family, old):
    new = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(old))).to_dict()
    assert identify(old | {"model_type": family}) == identify(new)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"output_gate_type": "sigmoid"},
        {"attn_output_gate": False},
        {"linear_conv_kernel_dim": 1},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"layer_types": ["linear_attention"]},
    ],
    ids=str,
)
def test_a_value_that_would_change_the_numbers_is_refused_by_name(change):
    with pytest.raises(StartupError, match=next(iter(change))):
        identify(families.CONFIGS["qwen3_next"] | change)
