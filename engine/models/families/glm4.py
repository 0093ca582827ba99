"""GLM-4: interleaved rotary on half of each head, and since its 0414 release four norms a layer."""

from dataclasses import replace
from typing import Any

from ...architecture import Architecture
from ...errors import StartupError
from ...layers.rotary import deinterleave
from ..family import Config, Family, Stored, with_mixers
from .llama import LAYER, NAMES, describe_plain


def _interleaved(name: str, count: str) -> Stored:
    def order(kind: Any) -> Any:
        return deinterleave(getattr(kind.mixer, count), kind.mixer.head_size, kind.mixer.rotary)

    return Stored(LAYER + name, order=order)


def describe_glm(config: Config) -> Architecture:
    arch = describe_plain(config, partial_rotary=True)
    return with_mixers(arch, qkv_bias=bool(config["attention_bias"]))


def describe_glm4(config: Config) -> Architecture:
    return replace(describe_glm(config), post_norms=True)


def describe_glm4v(config: Config) -> Architecture:
    """Text has the same position on all three axes of M-RoPE, which is then plain RoPE."""
    text = config["text_config"]
    if (model_type := text.get("model_type", "glm4v_text")) != "glm4v_text":
        raise StartupError(f"config.json: a {model_type} text model is not supported")
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    fixed = {"attention_bias": True, "tie_word_embeddings": tied}
    return describe_glm4({**_GLM4V_DEFAULTS, **text, **fixed})


_SIZES = {"vocab_size": 151_552, "hidden_size": 4096, "intermediate_size": 13_696}
_SIZES |= {"num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 2}
_GLM4V_DEFAULTS = _SIZES | {"max_position_embeddings": 32_768, "rms_norm_eps": 1e-5}

GLM = Family(
    architecture="GlmForCausalLM",
    model_type="glm",
    describe=describe_glm,
    names=NAMES
    | dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj")
    | {
        "query": _interleaved("self_attn.q_proj", "heads"),
        "key": _interleaved("self_attn.k_proj", "kv_heads"),
        "attention_post_norm": LAYER + "post_self_attn_layernorm",
        "mlp_post_norm": LAYER + "post_mlp_layernorm",
    },
    defaults=_SIZES
    | {"head_dim": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1.5625e-7}
    | {"attention_bias": True, "partial_rotary_factor": 0.5},
)
GLM4 = replace(GLM, architecture="Glm4ForCausalLM", model_type="glm4", describe=describe_glm4)
GLM4V = replace(
    GLM4.inside("Glm4vForConditionalGeneration", "glm4v", r"visual\.", tied=False),
    describe=describe_glm4v,
    aliases=dict.fromkeys(("glm46v", "glmga"), "Glm46VForConditionalGeneration"),
)
