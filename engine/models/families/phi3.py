"""Phi-3 and Phi-4: Llama with fused projections, partial rotary and LongRoPE."""

from ...architecture import Architecture
from ..family import Config, Family, read_window, refuse_if_set, with_mixers
from ..rope_scaling import ORIGINAL
from .llama import LAYER, NAMES, describe_plain


def describe(config: Config) -> Architecture:
    refuse_if_set(config, "attention_bias", "mlp_bias", "lm_head_bias")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its names in early checkpoints
        config = {**config, "rope_scaling": rope | {"rope_type": "longrope"}}
    arch, window = describe_plain(config, partial_rotary=True), read_window(config)
    # Some checkpoints turn the window off by making it longer than the context.
    return with_mixers(arch, window=window) if window and window < arch.context_length else arch


PHI3 = Family(
    architecture="Phi3ForCausalLM",
    model_type="phi3",
    describe=describe,
    names=NAMES
    | dict.fromkeys(("query", "key", "value"), LAYER + "self_attn.qkv_proj")
    | dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj"),
    defaults={"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5},
)
