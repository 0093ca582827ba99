"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from ..errors import StartupError
from .architecture import Architecture, Family, Source, read_size
from .rotary import read_frequencies


def describe(config: Mapping[str, Any]) -> Architecture:
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise StartupError(f"config.json: hidden_act {activation!r} is not supported")
    hidden_size, heads = read_size(config, "hidden_size"), read_size(config, "num_attention_heads")
    head_size = read_size(config, "head_dim", hidden_size // heads)
    return Architecture(
        vocab_size=read_size(config, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=read_size(config, "intermediate_size"),
        layers=read_size(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=read_size(config, "num_key_value_heads", heads),
        head_size=head_size,
        context_length=read_size(config, "max_position_embeddings", 2048),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rotary_frequencies=read_frequencies(config, head_size),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )


def sources(arch: Architecture) -> dict[str, list[Source]]:
    hidden, mlp = arch.hidden_size, arch.mlp_size
    q, kv = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    found = {
        "ends.embedding": [Source("model.embed_tokens.weight", (arch.vocab_size, hidden))],
        "ends.head": [Source("lm_head.weight", (arch.vocab_size, hidden))],
        "ends.norm.scale": [Source("model.norm.weight", (hidden,))],
    }
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    linears = {  # ours: (inputs, {theirs: outputs})
        "qkv": (hidden, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
        "out": (q, {"self_attn.o_proj": hidden}),
        "gate_up": (hidden, {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}),
        "down": (mlp, {"mlp.down_proj": hidden}),
    }
    for i in range(arch.layers):
        ours, theirs = f"layers.{i}", f"model.layers.{i}"
        for name, source in norms.items():
            found[f"{ours}.{name}.scale"] = [Source(f"{theirs}.{source}.weight", (hidden,))]
        for name, (inputs, parts) in linears.items():
            found[f"{ours}.{name}.weight"] = [
                Source(f"{theirs}.{part}.weight", (size, inputs)) for part, size in parts.items()
            ]
            found[f"{ours}.{name}.bias"] = [
                Source(f"{theirs}.{part}.bias", (size,)) for part, size in parts.items()
            ]
    return found


LLAMA = Family(describe, sources)
