"""Qwen2 and 2.5 (biased QKV), Qwen3 (QK norm) and Qwen3-MoE."""

from dataclasses import replace

from ..architecture import Architecture, MoeConfig
from .family import Config, Family, read_size, read_sliding_layers, read_window, refuse_if_set
from .llama import LAYER, NAMES, describe_plain, with_attention_bias

_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 32}
_EXPERT = LAYER + "mlp.experts.{expert}."


def _describe_shared(config: Config) -> Architecture:
    refuse_if_set(config, "dual_chunk_attention_config")
    return describe_plain(config, read_window(config) if config.get("use_sliding_window") else None)


def _describe_dense(config: Config) -> Architecture:
    arch = _describe_shared(config)
    sliding = read_sliding_layers(config, lambda i: i >= config.get("max_window_layers", 28))
    kind = arch.layers[0]
    return replace(arch, layers=tuple(kind if s else replace(kind, window=None) for s in sliding))


def describe_qwen2(config: Config) -> Architecture:
    return replace(_describe_dense(config), qkv_bias=True)


def describe_qwen3(config: Config) -> Architecture:
    return replace(with_attention_bias(_describe_dense(config), config), qk_norm=True)


def describe_qwen3_moe(config: Config) -> Architecture:
    arch = with_attention_bias(_describe_shared(config), config)
    moe = MoeConfig(
        experts=read_size(config, "num_experts", config.get("num_local_experts", 128)),
        experts_per_token=read_size(config, "num_experts_per_tok", 8),
        intermediate_size=read_size(config, "moe_intermediate_size", 768),
        renormalize=bool(config.get("norm_topk_prob")),
    )
    step, dense = read_size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = tuple(
        replace(kind, sparse=index not in dense and (index + 1) % step == 0)
        for index, kind in enumerate(arch.layers)
    )
    return replace(arch, qk_norm=True, moe=moe, layers=layers)


QWEN2 = Family(model_type="qwen2", describe=describe_qwen2, names=NAMES, defaults=_DEFAULTS)
QWEN3 = Family(
    model_type="qwen3", describe=describe_qwen3, names=NAMES, defaults=_DEFAULTS | {"head_dim": 128}
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    describe=describe_qwen3_moe,
    names=NAMES
    | {"router": LAYER + "mlp.gate"}
    | {f"expert_{part}": f"{_EXPERT}{part}_proj" for part in ("gate", "up", "down")},
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
)
