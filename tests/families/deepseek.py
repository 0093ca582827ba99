"""DeepSeek-V3, and the Kimis and GLMs that share its router or its latent attention."""

from tests.families.shapes import SHAPE, TOKENS, YARN

_EXPERTS = SHAPE | {"moe_intermediate_size": 20, "n_routed_experts": 12, "num_experts_per_tok": 3}
_GROUPS = {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
_LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 32, "q_lora_rank": 48, "v_head_dim": 24}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
_ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 1, "patch_size": 2}

CONFIGS = {
    "deepseek_v3": _EXPERTS
    | _GROUPS
    | _LATENT
    | {"n_shared_experts": 2, "attention_bias": True, "rms_norm_eps": 1e-2}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "kimi_k25": {
        "text_config": _EXPERTS | _LATENT | _ONE_LAYER | TOKENS | {"rope_interleave": False},
        "vision_config": _VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 8,
        "tie_word_embeddings": False,
    },
    "glm4_moe": _EXPERTS | _GROUPS | {"head_dim": 16, "use_qk_norm": True, "norm_topk_prob": False},
    "glm4v_moe": {
        "text_config": _EXPERTS
        | _ONE_LAYER
        | TOKENS
        | {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": _VISION | {"image_size": 4, "out_hidden_size": 64},
    },
    "glm4_moe_lite": _EXPERTS
    | _LATENT
    | {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": None, "attention_bias": True},
}
