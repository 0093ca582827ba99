"""gpt-oss: attention sinks, a window on alternate layers, and clamped experts with biases."""

from ...architecture import Architecture
from ...kernels.cpu.activation import ClampedSwiglu
from ...layers.moe import MoeConfig
from ..family import (
    BARE,
    Config,
    Family,
    Stored,
    read_positive,
    read_size,
    read_sliding_layers,
    with_mixers,
    with_mlps,
)
from .llama import LAYER, NAMES, describe_plain, with_attention_bias

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def describe(config: Config) -> Architecture:
    if config.get("rope_parameters") is None:  # `rope_scaling` still takes precedence
        config = {**config, "rope_parameters": _YARN}
    arch = with_mixers(with_attention_bias(describe_plain(config), config), sinks=True)
    if any(sliding := read_sliding_layers(config, lambda index: index % 2 == 0)):
        arch = with_mixers(arch, sliding, window=read_size(config, "sliding_window"))
    alpha, limit = (read_positive(config, f"swiglu_{name}") for name in ("alpha", "limit"))
    moe = MoeConfig(
        experts=read_size(config, "num_experts", config["num_local_experts"]),
        experts_per_token=read_size(config, "num_experts_per_tok"),
        intermediate_size=read_size(config, "intermediate_size"),
        renormalize=True,  # which equals a softmax over the top k logits
        router_bias=True,
        expert_bias=True,
        activation=ClampedSwiglu(alpha, limit),
    )
    return with_mlps(arch, moe)


_INTERLEAVED = Stored(
    LAYER + "mlp.experts.gate_up_proj",
    BARE,
    transposed=True,
    blocks=lambda kind: kind.mlp.intermediate_size,
)
GPT_OSS = Family(
    architecture="GptOssForCausalLM",
    model_type="gpt_oss",
    describe=describe,
    names=NAMES
    | {
        "sinks": Stored(LAYER + "self_attn.sinks", BARE),
        "router": LAYER + "mlp.router",
        "expert_gate": _INTERLEAVED,
        "expert_up": _INTERLEAVED,
        "expert_down": Stored(LAYER + "mlp.experts.down_proj", BARE, transposed=True),
    },
    defaults={
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
)
