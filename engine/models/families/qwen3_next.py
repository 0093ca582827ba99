"""Qwen3-Next: Qwen3.5's mixture, with its linear layers' projections fused by key head."""

from ...architecture import Architecture
from ...layers.gated_delta_net import QKV
from ..family import Config, Family, Stored, read_size, with_mlps
from .qwen3_5 import DEFAULTS, HYBRID_NAMES, LINEAR, UNUSED, describe_hybrid, read_moe


def describe(config: Config) -> Architecture:
    arch = describe_hybrid(config)
    if config.get("num_experts") == 0:
        return arch
    renormalize = bool(config.get("norm_topk_prob", True))
    moe = read_moe(config, experts=512, experts_per_token=10, renormalize=renormalize)
    step, dense = read_size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    sparse = [index not in dense and (index + 1) % step == 0 for index in range(len(arch.layers))]
    return with_mlps(arch, moe, sparse)


def _by_key_head(name: str) -> Stored:
    return Stored(LINEAR + name, blocks=lambda kind: kind.mixer.head_counts[1])


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    model_type="qwen3_next",
    describe=describe,
    names=HYBRID_NAMES
    | dict.fromkeys((*QKV, "delta_gate"), _by_key_head("in_proj_qkvz"))
    | dict.fromkeys(("delta_beta", "delta_time"), _by_key_head("in_proj_ba")),
    defaults=DEFAULTS | {"intermediate_size": 5632},
    unused=UNUSED,
)
