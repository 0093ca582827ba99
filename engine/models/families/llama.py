"""Llama 2 and 3, and the models that share their layout. Most other families start from it."""

from ...architecture import Architecture, LayerKind
from ...layers.attention import AttentionConfig
from ...layers.mlp import DenseConfig
from ..family import (
    Config,
    Family,
    read_activation,
    read_positive,
    read_size,
    with_mixers,
    with_mlps,
)
from ..rope_scaling import read_context, read_rotary, read_rotary_switch

LAYER = "model.layers.{layer}."
NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": LAYER + "input_layernorm",
    "query": LAYER + "self_attn.q_proj",
    "key": LAYER + "self_attn.k_proj",
    "value": LAYER + "self_attn.v_proj",
    "query_norm": LAYER + "self_attn.q_norm",
    "key_norm": LAYER + "self_attn.k_norm",
    "out": LAYER + "self_attn.o_proj",
    "mlp_norm": LAYER + "post_attention_layernorm",
    "gate": LAYER + "mlp.gate_proj",
    "up": LAYER + "mlp.up_proj",
    "down": LAYER + "mlp.down_proj",
}


def describe_plain(
    config: Config, window: int | None = None, partial_rotary: bool = False
) -> Architecture:
    """Describe a Llama-like model with no biases and identical layers."""
    hidden_size, heads = read_size(config, "hidden_size"), read_size(config, "num_attention_heads")
    head_size = read_size(config, "head_dim", hidden_size // heads)
    context = read_context(config)
    attention = AttentionConfig(
        heads=heads,
        kv_heads=read_size(config, "num_key_value_heads", heads),
        head_size=head_size,
        query_scale=head_size**-0.5,
        rotary=read_rotary(config, head_size, partial_rotary),
        window=window,
    )
    kind = LayerKind(
        attention, DenseConfig(intermediate_size=read_size(config, "intermediate_size"))
    )
    return Architecture(
        vocab_size=read_size(config, "vocab_size"),
        hidden_size=hidden_size,
        layers=(kind,) * read_size(config, "num_hidden_layers"),
        context_length=context,
        norm_eps=read_positive(config, "rms_norm_eps", 1e-6),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        activation=read_activation(config, "hidden_act"),
        rotary_switch=read_rotary_switch(config),
    )


def with_attention_bias(arch: Architecture, config: Config) -> Architecture:
    biased = bool(config.get("attention_bias"))
    return with_mixers(arch, qkv_bias=biased, out_bias=biased)


def describe(config: Config) -> Architecture:
    arch = with_attention_bias(describe_plain(config), config)
    size, biased = read_size(config, "intermediate_size"), bool(config.get("mlp_bias"))
    return with_mlps(arch, DenseConfig(intermediate_size=size, bias=biased))


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    describe=describe,
    names=NAMES,
    defaults={"max_position_embeddings": 2048},
)
