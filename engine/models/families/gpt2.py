"""GPT-2: learned positions, LayerNorm and a plain MLP."""

from ...architecture import Architecture, LayerKind
from ...layers.attention import AttentionConfig
from ...layers.mlp import DenseConfig
from ..family import (
    Config,
    Family,
    Stored,
    read_activation,
    read_positive,
    read_size,
    refuse_if_set,
)

_LAYER = "h.{layer}."


def describe(config: Config) -> Architecture:
    refuse_if_set(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    hidden_size, heads = read_size(config, "n_embd"), read_size(config, "n_head")
    attention = AttentionConfig(
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        query_scale=(hidden_size // heads) ** -0.5 if config["scale_attn_weights"] else 1.0,
        rotary=None,
        qkv_bias=True,
        out_bias=True,
    )
    inner = read_size(config, "n_inner", 4 * hidden_size)
    kind = LayerKind(attention, DenseConfig(intermediate_size=inner, gated=False, bias=True))
    return Architecture(
        vocab_size=read_size(config, "vocab_size"),
        hidden_size=hidden_size,
        layers=(kind,) * read_size(config, "n_layer"),
        context_length=read_size(config, "n_positions", 1024),
        norm_eps=read_positive(config, "layer_norm_epsilon", 1e-5),
        tied_embeddings=bool(config["tie_word_embeddings"]),
        activation=read_activation(config, "activation_function"),
        layer_norm=True,
        learned_positions=True,
    )


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    describe=describe,
    names={
        "embedding": "wte",
        "positions": "wpe",
        "norm": "ln_f",
        "head": "lm_head",
        "attention_norm": _LAYER + "ln_1",
        **dict.fromkeys(("query", "key", "value"), Stored(_LAYER + "attn.c_attn", transposed=True)),
        "out": Stored(_LAYER + "attn.c_proj", transposed=True),
        "mlp_norm": _LAYER + "ln_2",
        "up": Stored(_LAYER + "mlp.c_fc", transposed=True),
        "down": Stored(_LAYER + "mlp.c_proj", transposed=True),
    },
    defaults={
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    renames={"transformer.": ""},
    unused=r"\.attn\.(masked_)?bias$",
)
