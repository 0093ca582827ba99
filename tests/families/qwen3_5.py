"""Qwen3.5 and Qwen3-Next, whose linear layers keep a recurrent state."""

from tests.families.shapes import SHAPE, TOKENS, YARN

_ROPE = {"rope_type": "default", "rope_theta": 900.0, "partial_rotary_factor": 0.5}
_MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_DENSE = SHAPE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": _ROPE | _MROPE,
}
_MOE = _DENSE | {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4}
_TIED = {"tie_word_embeddings": True}

CONFIGS = {
    "qwen3_5_text": _DENSE
    | {"num_hidden_layers": 3, "attention_bias": True, "linear_conv_kernel_dim": 3}
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"rope_parameters": _ROPE | _MROPE | YARN},
    "qwen3_5": {"text_config": _DENSE | TOKENS | _TIED, "vision_config": _VISION} | _TIED,
    "qwen3_5_moe_text": _MOE,
    "qwen3_5_moe": {"text_config": _MOE | TOKENS, "vision_config": _VISION},
    "qwen3_next": _MOE
    | {"rope_parameters": _ROPE, "mlp_only_layers": [1], "norm_topk_prob": False},
}
