"""Gemma 4: dense, with experts beside the MLP, and small with per-layer inputs and shared KV."""

from dataclasses import replace

from ...architecture import Architecture, LayerKind, MlpConfig
from ...errors import StartupError
from ...layers.attention import AttentionConfig
from ...layers.mlp import DenseConfig
from ...layers.moe import MoeConfig
from ...layers.parallel_moe import ParallelMoeConfig
from ..family import (
    BARE,
    Config,
    Family,
    Stored,
    read_activation,
    read_layer_configs,
    read_positive,
    read_size,
    read_sliding_layers,
    refuse_if_set,
)
from ..rope_scaling import for_layer_type, read_rotary
from .experts import expert_names
from .gemma import GEMMA_NAMES
from .llama import LAYER

_NAMES = GEMMA_NAMES | {
    "layer_scalar": Stored(LAYER + "layer_scalar", BARE),
    "per_layer_embedding": Stored("model.embed_tokens_per_layer", all_layers_along=1),
    "per_layer_projection": Stored("model.per_layer_model_projection", all_layers_along=0),
    "per_layer_projection_norm": "model.per_layer_projection_norm",
    "per_layer_gate": LAYER + "per_layer_input_gate",
    "per_layer_out": LAYER + "per_layer_projection",
    "per_layer_post_norm": LAYER + "post_per_layer_input_norm",
    "dense_post_norm": LAYER + "post_feedforward_layernorm_1",
    "moe_norm": LAYER + "pre_feedforward_layernorm_2",
    "moe_post_norm": LAYER + "post_feedforward_layernorm_2",
    "router": LAYER + "router.proj",
    "router_norm": Stored(LAYER + "router.scale", BARE),
    "expert_scales": Stored(LAYER + "router.per_expert_scale", BARE),
    **expert_names(LAYER + "experts", LAYER + "moe.experts"),  # the second in some quantized ones
}
_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def _attention(config: Config, slides: bool) -> AttentionConfig:
    keys_as_values = bool(config.get("attention_k_eq_v")) and not slides
    head_size, kv_heads = read_size(config, "head_dim"), read_size(config, "num_key_value_heads")
    if not slides and "per_layer_config" not in config:  # the older way to say the same
        head_size = read_size(config, "global_head_dim")
        if keys_as_values:
            kv_heads = read_size(config, "num_global_key_value_heads", kv_heads)
    by_type = {**config, "rope_parameters": config.get("rope_parameters") or _ROPE}
    return AttentionConfig(
        heads=read_size(config, "num_attention_heads"),
        kv_heads=kv_heads,
        head_size=head_size,
        query_scale=1.0,
        rotary=read_rotary(for_layer_type(by_type, slides), head_size),
        window=read_size(config, "sliding_window") if slides else None,
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
        qk_norm=True,
        value_norm=True,
        keys_as_values=keys_as_values,
    )


def _mlp(config: Config, shares_kv: bool) -> MlpConfig:
    width = 2 if shares_kv and config.get("use_double_wide_mlp") else 1
    dense = DenseConfig(intermediate_size=width * read_size(config, "intermediate_size"))
    if not config.get("enable_moe_block"):
        return dense
    moe = MoeConfig(
        experts=read_size(config, "num_experts"),
        experts_per_token=read_size(config, "top_k_experts"),
        intermediate_size=read_size(config, "moe_intermediate_size"),
        renormalize=True,
        expert_scales=True,
    )
    return ParallelMoeConfig(dense, moe)


def _layers(config: Config) -> tuple[LayerKind, ...]:
    """Each of the last `num_kv_shared_layers` reads the KV of the last other layer of its type."""
    sliding = [*read_sliding_layers(config, lambda index: (index + 1) % 6 != 0)[:-1], False]
    mixers = list(map(_attention, read_layer_configs(config), sliding))
    shared = read_size(config, "num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
    first = max(0, len(mixers) - shared)
    sources = {slides: index for index, slides in enumerate(sliding[:first])}
    for index in range(first, len(mixers)):
        source = sources.get(sliding[index])
        if source is None or mixers[source] != mixers[index]:
            raise StartupError(
                f"config.json: num_kv_shared_layers leaves layer {index} none like it to share with"
            )
        mixers[index] = replace(mixers[index], shared_from=source)
    return tuple(LayerKind(mixer, _mlp(config, mixer.shared_from is not None)) for mixer in mixers)


def describe(config: Config) -> Architecture:
    refuse_if_set(config, "rope_scaling")
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise StartupError("config.json: use_bidirectional_attention is not supported for text")
    hidden_size, vocab_size = read_size(config, "hidden_size"), read_size(config, "vocab_size")
    per_layer, cap = "hidden_size_per_layer_input", "final_logit_softcapping"
    if config.get(per_layer) and config.get("vocab_size_per_layer_input") != vocab_size:
        raise StartupError("config.json: vocab_size_per_layer_input must equal vocab_size")
    return Architecture(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        layers=_layers(config),
        context_length=read_size(config, "max_position_embeddings"),
        norm_eps=read_positive(config, "rms_norm_eps", 1e-6),
        tied_embeddings=bool(config["tie_word_embeddings"]),
        activation=read_activation(config, "hidden_activation"),
        post_norms=True,
        layer_scalars=True,
        embedding_scale=hidden_size**0.5,
        per_layer_input_size=read_size(config, per_layer) if config.get(per_layer) else 0,
        final_logit_softcap=None if config.get(cap) is None else read_positive(config, cap),
    )


def describe_unified(config: Config) -> Architecture:
    refuse_if_set(config, "hidden_size_per_layer_input", "enable_moe_block")  # it has neither
    return describe(config)


GEMMA4 = Family(
    architecture="Gemma4ForCausalLM",
    model_type="gemma4_text",
    describe=describe,
    names=_NAMES,
    defaults=_DEFAULTS
    | {"max_position_embeddings": 131_072, "sliding_window": 512}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144},
    unused=r"self_attn\.[kv]_(proj|norm)\.",  # checkpoints have these even in layers that share KV
    per_layer_keys=("head_dim", "num_key_value_heads"),
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    architecture="Gemma4UnifiedForCausalLM",
    model_type="gemma4_unified_text",
    describe=describe_unified,
    defaults=_DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024},
)
_MEDIA = "(vision|audio)_(tower|embedder)|embed_(vision|audio)"
GEMMA4_MULTIMODAL = GEMMA4.inside("Gemma4ForConditionalGeneration", "gemma4", _MEDIA, tied=True)
GEMMA4_UNIFIED_MULTIMODAL = GEMMA4_UNIFIED.inside(
    "Gemma4UnifiedForConditionalGeneration", "gemma4_unified", _MEDIA, tied=True
)
