"""Gemma 2 and Gemma 3: four norms a layer, and a mix of sliding-window and full attention."""

from dataclasses import replace

from ...architecture import Architecture
from ..family import (
    Config,
    Family,
    read_activation,
    read_positive,
    read_size,
    read_sliding_layers,
    read_window,
    refuse_if_set,
    with_mixers,
)
from ..rope_scaling import read_rotary
from .llama import LAYER, NAMES, describe_plain, with_attention_bias

GEMMA_NAMES = NAMES | {
    "attention_post_norm": LAYER + "post_attention_layernorm",
    "mlp_norm": LAYER + "pre_feedforward_layernorm",
    "mlp_post_norm": LAYER + "post_feedforward_layernorm",
}
# Gemma 3's multimodal checkpoints leave out every key that has its default.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _describe_shared(config: Config) -> Architecture:
    refuse_if_set(config, "use_bidirectional_attention")
    attn_logit_softcap, final_logit_softcap = (
        None if config.get(key) is None else read_positive(config, key)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    arch = with_attention_bias(describe_plain(config), config)
    query_scale = read_positive(config, "query_pre_attn_scalar") ** -0.5
    return replace(
        with_mixers(arch, query_scale=query_scale, logit_softcap=attn_logit_softcap),
        activation=read_activation(config, "hidden_activation"),
        embedding_scale=arch.hidden_size**0.5,
        norm_offset=1.0,
        post_norms=True,
        final_logit_softcap=final_logit_softcap,
    )


def describe_gemma2(config: Config) -> Architecture:
    sliding = read_sliding_layers(config, lambda index: index % 2 == 0)
    return with_mixers(_describe_shared(config), sliding, window=read_window(config))


def describe_gemma3(config: Config) -> Architecture:
    refuse_if_set(config, "attn_logit_softcapping")  # transformers reads it and never applies it
    by_type = config.get("rope_parameters") or {}
    scaling = {**by_type.get("full_attention", {}), **(config.get("rope_scaling") or {})}
    arch = _describe_shared({**config, "rope_parameters": None, "rope_scaling": scaling})
    rope = {"rope_theta": config["rope_local_base_freq"], **by_type.get("sliding_attention", {})}
    rotary = read_rotary({**config, "rope_scaling": rope}, read_size(config, "head_dim"))
    period = read_size(config, "sliding_window_pattern", 6)
    sliding = read_sliding_layers(config, lambda index: (index + 1) % period != 0)
    arch = with_mixers(arch, sliding, rotary=rotary, window=read_window(config))
    return replace(
        with_mixers(arch, qk_norm=True),
        # Gemma 3 states its length with RoPE scaling already applied.
        context_length=read_size(config, "max_position_embeddings"),
    )


GEMMA2 = Family(
    architecture="Gemma2ForCausalLM",
    model_type="gemma2",
    describe=describe_gemma2,
    names=GEMMA_NAMES,
    defaults=_DEFAULTS
    | {"vocab_size": 256_000, "max_position_embeddings": 8192}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
)
GEMMA3 = Family(
    architecture="Gemma3ForCausalLM",
    model_type="gemma3_text",
    describe=describe_gemma3,
    names=GEMMA_NAMES,
    defaults=_DEFAULTS
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
)
GEMMA3_MULTIMODAL = GEMMA3.inside(
    "Gemma3ForConditionalGeneration", "gemma3", "vision_tower|multi_modal_projector", tied=True
)
