"""Gemma 4. Its three forms are spread over its four model types."""

from tests.families.shapes import SHAPE, TOKENS, WINDOW

_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT = SHAPE | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": [_SLIDING, _FULL],
    "final_logit_softcapping": 6.0,
    "rms_norm_eps": 1e-3,  # large enough that the scale of a norm's input matters
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.25},
    },
}
_DENSE = _TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_MIXTURE = _DENSE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_MIXTURE |= {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
_SMALL = _TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
}
_PADDED = TOKENS | {"pad_token_id": 1}  # the multimodal models look this token up
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
_VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}

CONFIGS = {
    "gemma4_text": _SMALL,
    "gemma4": {"text_config": _MIXTURE | _PADDED, "vision_config": _VISION},
    "gemma4_unified_text": _TEXT | {"attention_bias": True, "tie_word_embeddings": False},
    "gemma4_unified": {
        "text_config": _DENSE | _PADDED,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
}
