"""Qwen3.5 and its successors, dense and mixture: three layers in four are Gated DeltaNet."""

from dataclasses import replace

from ...architecture import Architecture
from ...errors import StartupError
from ...layers.gated_delta_net import CONVOLUTIONS, QKV, GatedDeltaNetConfig
from ...layers.moe import MoeConfig
from ..family import BARE, Config, Family, Stored, read_size, with_mixers, with_mlps
from .experts import GATED_SHARED_NAMES, MOE_NAMES
from .llama import LAYER, NAMES, describe_plain, with_attention_bias

LINEAR = LAYER + "linear_attn."
_GATED_QUERY = Stored(LAYER + "self_attn.q_proj", blocks=lambda kind: kind.mixer.head_counts[0])
HYBRID_NAMES = {
    **NAMES,
    **MOE_NAMES,
    **GATED_SHARED_NAMES,
    **dict.fromkeys(("query", "output_gate"), _GATED_QUERY),
    **dict.fromkeys(QKV, LINEAR + "in_proj_qkv"),
    "delta_gate": LINEAR + "in_proj_z",
    "delta_beta": LINEAR + "in_proj_b",
    "delta_time": LINEAR + "in_proj_a",
    **dict.fromkeys(CONVOLUTIONS, LINEAR + "conv1d"),
    "delta_log_rate": Stored(LINEAR + "A_log", BARE),
    "delta_time_bias": Stored(LINEAR + "dt_bias", BARE),
    "delta_norm": LINEAR + "norm",
    "delta_out": LINEAR + "out_proj",
}
DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
}
UNUSED = r"\.inv_freq$|^mtp\."  # the head that drafts tokens


def _read_linear_layers(config: Config) -> list[bool]:
    count = read_size(config, "num_hidden_layers")
    if (types := config.get("layer_types")) is None:
        interval = read_size(config, "full_attention_interval", 4)
        return [(index + 1) % interval != 0 for index in range(count)]
    if unknown := set(types) - {"full_attention", "linear_attention"}:
        raise StartupError(f"config.json: layer_types {min(unknown)!r} is not supported")
    if len(types) != count:
        raise StartupError(f"config.json: layer_types names {len(types)} of {count} layers")
    return [name == "linear_attention" for name in types]


def describe_hybrid(config: Config) -> Architecture:
    # The state is float32, whatever `mamba_ssm_dtype` says, as in transformers.
    for key, allowed in (
        ("hidden_act", ("silu", "swish")),
        ("output_gate_type", ("silu", "swish")),
        ("attn_output_gate", (True,)),
    ):
        if config.get(key) not in (None, *allowed):
            raise StartupError(f"config.json: {key} {config[key]!r} is not supported")
    linear = GatedDeltaNetConfig(
        key_heads=read_size(config, "linear_num_key_heads", 16),
        value_heads=read_size(config, "linear_num_value_heads", 32),
        key_size=read_size(config, "linear_key_head_dim", 128),
        value_size=read_size(config, "linear_value_head_dim", 128),
        taps=read_size(config, "linear_conv_kernel_dim", 4),
    )
    if linear.taps < 2:
        raise StartupError("config.json: linear_conv_kernel_dim must be at least 2")
    arch = with_attention_bias(describe_plain(config, partial_rotary=True), config)
    arch = with_mixers(arch, qk_norm=True, output_gate=True)
    layers = (
        replace(kind, mixer=linear) if is_linear else kind
        for kind, is_linear in zip(arch.layers, _read_linear_layers(config), strict=True)
    )
    return replace(arch, layers=tuple(layers), norm_offset=1.0)


def read_moe(config: Config, experts: int, experts_per_token: int, renormalize: bool) -> MoeConfig:
    """The two counts are the family's defaults."""
    return MoeConfig(
        experts=read_size(config, "num_experts", experts),
        experts_per_token=read_size(config, "num_experts_per_tok", experts_per_token),
        intermediate_size=read_size(config, "moe_intermediate_size", 512),
        renormalize=renormalize,
        shared_size=read_size(config, "shared_expert_intermediate_size", 512),
        shared_router=True,
    )


def describe_moe(config: Config) -> Architecture:
    moe = read_moe(config, experts=256, experts_per_token=8, renormalize=True)
    return with_mlps(describe_hybrid({**config, "intermediate_size": moe.intermediate_size}), moe)


QWEN3_5_TEXT = Family(
    architecture="Qwen3_5ForCausalLM",
    model_type="qwen3_5_text",
    describe=describe_hybrid,
    names=HYBRID_NAMES,
    defaults=DEFAULTS | {"num_key_value_heads": 4},
    # A text model that was loaded from a multimodal checkpoint is saved under those names again.
    renames={"model.language_model.": "model."},
    unused=UNUSED,
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    architecture="Qwen3_5MoeForCausalLM",
    model_type="qwen3_5_moe_text",
    describe=describe_moe,
    defaults=DEFAULTS,
)
_VISION = r"^(model\.)?visual\."
QWEN3_5 = QWEN3_5_TEXT.inside("Qwen3_5ForConditionalGeneration", "qwen3_5", _VISION, tied=False)
QWEN3_5_MOE = QWEN3_5_MOE_TEXT.inside(
    "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _VISION, tied=False
)
