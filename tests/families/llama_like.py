"""Phi-3, Granite, SmolLM3, the Ministrals, GLM-4 and OLMo, which each change little of Llama."""

from tests.families.shapes import SHAPE, TOKENS, WINDOW, YARN

# transformers gives a whole sequence one set of frequencies, so `check_greedy` holds only for those
# that do not grow past this length. tests/engine/models/test_longrope.py has some that do.
ROTARY_SWITCH = 160

_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "rope_theta": 500.0}
_LONGROPE |= {"short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0]}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_MINISTRAL3 = SHAPE | {
    "head_dim": 12,
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 24, "llama_4_scaling_beta": 0.3}
    | {"rope_theta": 900.0, "mscale": 1.0, "mscale_all_dim": 0.5},
}
_GLM = SHAPE | {"head_dim": 16}
_VISION = {"hidden_size": 8, "intermediate_size": 8}

CONFIGS = {
    "phi3": SHAPE
    | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": ROTARY_SWITCH}
    | {"sliding_window": 5 * WINDOW},
    "granite": SHAPE
    | _BIASES
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.6, "logits_scaling": 1.7},
    "smollm3": SHAPE
    | _BIASES
    | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": WINDOW},
    "ministral": SHAPE | _WINDOWS | {"head_dim": 12},
    "ministral3": _MINISTRAL3 | {"sliding_window": WINDOW},
    "mistral3": {
        "text_config": _MINISTRAL3 | TOKENS | {"model_type": "ministral3"},
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8},
        "image_token_index": 2,
        "tie_word_embeddings": False,
    },
    "glm": _GLM | {"attention_bias": False, "partial_rotary_factor": 1.0},
    "glm4": _GLM,
    "glm4v": {
        "text_config": SHAPE
        | TOKENS
        | {"rope_parameters": {"partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}},
        "vision_config": _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64},
    },
    "olmo2": SHAPE | {"attention_bias": True},
    "olmo3": SHAPE
    | _WINDOWS
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 300.0}}},
}
