"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from ..architecture import Architecture
from ..layers.moe import MoeConfig
from .family import Config, Family, read_size, read_window, refuse_if_set, with_mlps
from .llama import LAYER, NAMES, describe_plain

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_EXPERT = LAYER + "block_sparse_moe.experts.{expert}."


def describe_mistral(config: Config) -> Architecture:
    refuse_if_set(config, "layer_types")  # only Ministral sets it
    return describe_plain(config, read_window(config))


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
    describe=describe_mistral,
    names=NAMES,
    defaults=_DEFAULTS | {"sliding_window": 4096},
)
MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    describe=describe_mixtral,
    names=NAMES
    | {
        "router": LAYER + "block_sparse_moe.gate",
        "expert_gate": _EXPERT + "w1",
        "expert_up": _EXPERT + "w3",
        "expert_down": _EXPERT + "w2",
    },
    defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
