"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts chosen by sigmoid scores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...architecture import Architecture, LayerKind
from ...errors import StartupError
from ...layers.latent_attention import LatentAttentionConfig
from ...layers.rotary import deinterleave
from ..family import Config, Family, Stored, read_positive, read_size, refuse_if_set
from ..rope_scaling import read_rotary
from .experts import MTP_LAYER, SIGMOID_MOE_NAMES, with_sigmoid_experts
from .llama import LAYER, NAMES, describe_plain


def describe_latent(config: Config) -> Architecture:
    """Describe a model with latent attention, and a dense MLP in every layer."""
    refuse_if_set(config, "index_topk", "llama_4_scaling")  # sparse attention; scaled queries
    rope_size, nope_size = (read_size(config, f"qk_{part}_head_dim") for part in ("rope", "nope"))
    if rope_size % 2:
        raise StartupError(f"config.json: qk_rope_head_dim must be even, got {rope_size}")
    mixer = LatentAttentionConfig(
        heads=read_size(config, "num_attention_heads"),
        latent_size=read_size(config, "kv_lora_rank"),
        query_rank=None if config["q_lora_rank"] is None else read_size(config, "q_lora_rank"),
        nope_size=nope_size,
        value_size=read_size(config, "v_head_dim"),
        query_scale=(nope_size + rope_size) ** -0.5 * _yarn_mscale(config) ** 2,
        rotary=read_rotary(config, rope_size),
        interleaved=bool(config["rope_interleave"]),
        bias=bool(config.get("attention_bias")),
    )
    arch = describe_plain({**config, "head_dim": rope_size})
    return replace(arch, layers=tuple(replace(kind, mixer=mixer) for kind in arch.layers))


def _yarn_mscale(config: Config) -> float:
    """The factor that stretching the context puts on whole queries and keys, rotated or not."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) == "default":
        return 1.0
    growth = 0.1 * math.log(max(1, read_positive(rope, "factor")))
    return 1 + growth * (rope.get("mscale_all_dim") or 0)


def _query_order(kind: LayerKind) -> np.ndarray:
    mixer: Any = kind.mixer
    return _rotary_order(mixer, mixer.heads, mixer.nope_size)


def _latent_order(kind: LayerKind) -> np.ndarray:
    mixer: Any = kind.mixer
    return _rotary_order(mixer, 1, mixer.latent_size)


def _rotary_order(mixer: LatentAttentionConfig, heads: int, start: int) -> np.ndarray:
    size = start + mixer.rope_size
    if mixer.interleaved:
        return deinterleave(heads, size, mixer.rotary, start)
    return np.arange(heads * size)


_ATTENTION = LAYER + "self_attn."
_KV_UP = Stored(_ATTENTION + "kv_b_proj", blocks=lambda kind: kind.mixer.head_counts[0])
DEEPSEEK_V3 = Family(
    architecture="DeepseekV3ForCausalLM",
    model_type="deepseek_v3",
    aliases={"kimi_k2": "DeepseekV3ForCausalLM"},
    describe=lambda config: with_sigmoid_experts(describe_latent(config), config),
    names=NAMES
    | SIGMOID_MOE_NAMES
    | {
        "query": Stored(_ATTENTION + "q_proj", order=_query_order),
        "query_down": _ATTENTION + "q_a_proj",
        "query_norm": _ATTENTION + "q_a_layernorm",
        "query_up": Stored(_ATTENTION + "q_b_proj", order=_query_order),
        "latent": Stored(_ATTENTION + "kv_a_proj_with_mqa", order=_latent_order),
        "latent_norm": _ATTENTION + "kv_a_layernorm",
        "key_up": _KV_UP,
        "value_up": _KV_UP,
    },
    defaults={
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    unused=rf"\.inv_freq$|{MTP_LAYER}",
)
_VISION = r"vision_tower\.|mm_projector\."
KIMI_K25 = DEEPSEEK_V3.inside("KimiK25ForConditionalGeneration", "kimi_k25", _VISION, tied=True)
KIMI_K25 = replace(
    KIMI_K25,
    # transformers gives the class and the layers other names than the published ones.
    aliases={"kimi_k25": "Kimi_K25ForConditionalGeneration"},
    renames={"language_model.model.blocks.": "model.layers.", **KIMI_K25.renames},
)
