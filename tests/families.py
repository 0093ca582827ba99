"""A tiny random checkpoint of each family, written by transformers, with its options on."""

import shutil

import torch
import transformers

from tests.tiny import SHAPE

WINDOW = 9
_SHAPE = SHAPE | {"vocab_size": 371, "num_attention_heads": 8}  # heads for eight devices
_TOKENS = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = _SHAPE | {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 11}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 7000.0, "factor": 8.0},
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}

CONFIGS = {
    "llama": _SHAPE | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "mistral": _SHAPE | {"sliding_window": WINDOW, "head_dim": 12},
    "mixtral": _SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": _SHAPE
    | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    | {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": _SHAPE
    | {"head_dim": 16, "attention_bias": True}
    | {"rope_parameters": _YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 0.8}},
    "qwen3_moe": _SHAPE
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "text_config": _GEMMA3 | _TOKENS,
        "vision_config": _VISION | {"num_attention_heads": 1, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 8, "n_inner": 100, "n_positions": 512}
    | {"vocab_size": 371},
}


def save(folder, family, tokenizer_folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_TOKENS | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        starts_at_one = parameter.ndim == 1 and "bias" not in name and "gemma" not in family
        parameter.data = torch.randn_like(parameter) * 0.15 + starts_at_one
    model.to(dtype).save_pretrained(folder, max_shard_size=200_000)
    for file in [*tokenizer_folder.glob("tokenizer*"), *tokenizer_folder.glob("*.jinja")]:
        shutil.copy(file, folder)
    return folder
