"""Qwen2 and 2.5 (biased QKV), Qwen3 (QK norm) and Qwen3-MoE."""

from ...architecture import Architecture
from ...layers.moe import MoeConfig
from ..family import (
    Config,
    Family,
    read_size,
    read_sliding_layers,
    read_window,
    refuse_if_set,
    with_mixers,
    with_mlps,
)
from .experts import MOE_NAMES
from .llama import NAMES, describe_plain, with_attention_bias

_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 32}


def _describe_shared(config: Config) -> Architecture:
    refuse_if_set(config, "dual_chunk_attention_config")
    return describe_plain(config, read_window(config) if config.get("use_sliding_window") else None)


def _describe_dense(config: Config) -> Architecture:
    arch = _describe_shared(config)
    sliding = read_sliding_layers(config, lambda i: i >= config.get("max_window_layers", 28))
    return with_mixers(arch, [not slides for slides in sliding], window=None)


def describe_qwen2(config: Config) -> Architecture:
    return with_mixers(_describe_dense(config), qkv_bias=True)


def describe_qwen3(config: Config) -> Architecture:
    return with_mixers(with_attention_bias(_describe_dense(config), config), qk_norm=True)


def describe_qwen3_moe(config: Config) -> Architecture:
    arch = with_attention_bias(_describe_shared(config), config)
    moe = MoeConfig(
        experts=read_size(config, "num_experts", config.get("num_local_experts", 128)),
        experts_per_token=read_size(config, "num_experts_per_tok", 8),
        intermediate_size=read_size(config, "moe_intermediate_size", 768),
        renormalize=bool(config.get("norm_topk_prob")),
    )
    step, dense = read_size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    sparse = [index not in dense and (index + 1) % step == 0 for index in range(len(arch.layers))]
    return with_mlps(with_mixers(arch, qk_norm=True), moe, sparse)


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    model_type="qwen2",
    describe=describe_qwen2,
    names=NAMES,
    defaults=_DEFAULTS,
)
QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    model_type="qwen3",
    describe=describe_qwen3,
    names=NAMES,
    defaults=_DEFAULTS | {"head_dim": 128},
)
QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    describe=describe_qwen3_moe,
    names=NAMES | MOE_NAMES,
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
)
