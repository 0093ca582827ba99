"""Mistral, which is Llama with a sliding window, its smaller kin, and Mixtral, with experts."""

from dataclasses import replace

from ...architecture import Architecture
from ...errors import StartupError
from ...layers.moe import MoeConfig
from ..family import (
    Config,
    Family,
    read_positive,
    read_size,
    read_sliding_layers,
    read_window,
    refuse_if_set,
    with_mixers,
    with_mlps,
)
from ..rope_scaling import ORIGINAL, read_rope_settings
from .experts import expert_names
from .llama import LAYER, NAMES, describe_plain

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_MOE = LAYER + "block_sparse_moe.", LAYER + "mlp."  # as on the hub, and as transformers holds it
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL: 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe_mistral(config: Config) -> Architecture:
    refuse_if_set(config, "layer_types")  # only Ministral sets it
    return describe_plain(config, read_window(config))


def describe_ministral(config: Config) -> Architecture:
    sliding = read_sliding_layers(config, lambda _: True)
    return with_mixers(describe_plain(config), sliding, window=read_window(config))


def describe_ministral3(config: Config) -> Architecture:
    config = {**config, "rope_parameters": config.get("rope_parameters") or _MINISTRAL3_ROPE}
    arch, rope = describe_mistral(config), read_rope_settings(config)
    if not rope.get("llama_4_scaling_beta"):
        return arch
    scale = read_positive(rope, "llama_4_scaling_beta"), read_size(rope, ORIGINAL)
    return with_mixers(arch, position_scale=scale)


def _describe_text_of_mistral3(config: Config) -> Architecture:
    families = {each.model_type: each for each in (MISTRAL, MINISTRAL, MINISTRAL3)}
    if (family := families.get(config.get("model_type", "mistral"))) is None:
        raise StartupError(f"config.json: a {config['model_type']} text model is not supported")
    describe = describe_mistral if family is MISTRAL else family.describe
    return describe({**family.defaults, **config})


def describe_mixtral(config: Config) -> Architecture:
    arch = describe_mistral(config)
    moe = MoeConfig(
        experts=read_size(config, "num_local_experts", config.get("num_experts", 8)),
        experts_per_token=read_size(config, "num_experts_per_tok", 2),
        intermediate_size=read_size(config, "intermediate_size"),
        renormalize=True,
    )
    return with_mlps(arch, moe)


MISTRAL = Family(
    architecture="MistralForCausalLM",
    model_type="mistral",
    describe=describe_ministral,  # transformers takes one with `layer_types` for a Ministral
    names=NAMES,
    defaults=_DEFAULTS | {"sliding_window": 4096},
)
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM", model_type="ministral")
MINISTRAL3 = Family(
    architecture="Ministral3ForCausalLM",
    model_type="ministral3",
    describe=describe_ministral3,
    names=NAMES,
    defaults={"vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336}
    | {"num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5},
)
MISTRAL3 = replace(MISTRAL, describe=_describe_text_of_mistral3, defaults={}).inside(
    "Mistral3ForConditionalGeneration", "mistral3", "vision_tower|multi_modal_projector", tied=True
)
MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    describe=describe_mixtral,
    names=NAMES
    | {"router": tuple(moe + "gate" for moe in _MOE)}
    | expert_names(*(moe + "experts" for moe in _MOE), projections=("w1", "w3", "w2")),
    defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
