"""Llama, GPT-2, and the Mistrals, Qwens and Gemmas that share their layers."""

from tests.families.shapes import SHAPE, TOKENS, WINDOW, YARN

_GEMMA = SHAPE | {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 11}
_GEMMA3 = _GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 7000.0, "factor": 8.0},
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}

CONFIGS = {
    "llama": SHAPE | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "mistral": SHAPE | {"sliding_window": WINDOW, "head_dim": 12},
    "mixtral": SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": SHAPE
    | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    | {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": SHAPE
    | {"head_dim": 16, "attention_bias": True}
    | {"rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 0.8}},
    "qwen3_moe": SHAPE
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "text_config": _GEMMA3 | TOKENS,
        "vision_config": _VISION | {"num_attention_heads": 1, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 8, "n_inner": 100, "n_positions": 512}
    | {"vocab_size": 371},
}
