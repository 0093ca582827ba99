"""GLM-4.5 to 4.7, which route as DeepSeek-V3 does. GLM-4.7-Flash has its latent attention too."""

from dataclasses import replace

from ...architecture import Architecture
from ...errors import StartupError
from ..family import Config, Family, with_mixers
from .deepseek import DEEPSEEK_V3, describe_latent
from .experts import SIGMOID_MOE_NAMES, with_sigmoid_experts
from .llama import NAMES, describe_plain


def describe(config: Config) -> Architecture:
    arch = with_mixers(
        describe_plain(config, partial_rotary=True),
        qkv_bias=bool(config.get("attention_bias")),
        qk_norm=bool(config.get("use_qk_norm")),
    )
    return with_sigmoid_experts(arch, config)


def describe_text_half(config: Config) -> Architecture:
    defaults = {**GLM4_MOE.defaults, "max_position_embeddings": 65_536, "attention_bias": True}
    arch = describe(defaults | config["text_config"])
    # Either level of the config may tie the head.
    return replace(arch, tied_embeddings=True) if config.get("tie_word_embeddings") else arch


def describe_lite(config: Config) -> Architecture:
    arch = describe_latent(config)
    types = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (len(arch.layers) - 1)
    if len(types) < len(arch.layers) or set(types) - {"dense", "sparse"}:
        raise StartupError("config.json: mlp_layer_types must call each layer dense or sparse")
    return with_sigmoid_experts(arch, config, [name == "sparse" for name in types])


_DEFAULTS = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
GLM4_MOE = Family(
    architecture="Glm4MoeForCausalLM",
    model_type="glm4_moe",
    describe=describe,
    names=NAMES | SIGMOID_MOE_NAMES,
    defaults=_DEFAULTS
    | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
    },
    unused=DEEPSEEK_V3.unused,
)
GLM4V_MOE = replace(
    GLM4_MOE.inside("Glm4vMoeForConditionalGeneration", "glm4v_moe", r"visual\.", tied=False),
    describe=describe_text_half,
)
GLM4_MOE_LITE = Family(
    architecture="Glm4MoeLiteForCausalLM",
    model_type="glm4_moe_lite",
    describe=describe_lite,
    names=DEEPSEEK_V3.names,
    defaults={
        **DEEPSEEK_V3.defaults,
        **_DEFAULTS,
        "max_position_embeddings": 202_752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
    unused=DEEPSEEK_V3.unused,
)
