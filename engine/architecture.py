"""The hyperparameters of a decoder, in one form for every model family."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # `inv_freq` in transformers, with RoPE scaling applied
    scale: float = 1.0  # multiplies cos and sin; YaRN's attention factor


@dataclass(frozen=True)
class LayerKind:
    """Everything that may differ between the layers of one model."""

    rotary: RotaryConfig | None
    window: int | None = None  # the sliding window, which counts the token's own position
    sparse: bool = False  # the layer has a mixture of experts in place of a dense MLP


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int
    experts_per_token: int
    intermediate_size: int
    renormalize: bool  # scale the top-k routing weights to sum to 1


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a family reads from config.json. The fields' defaults describe Llama."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerKind, ...]
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_eps: float
    query_scale: float  # multiplies the queries; usually head_size ** -0.5
    tied_embeddings: bool
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True  # the MLP has a gate projection, as in SwiGLU
    moe: MoeConfig | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to the stored weight of each norm
    qk_norm: bool = False
    post_norms: bool = False  # extra norms on the outputs of attention and of the MLP
    learned_positions: bool = False
    embedding_scale: float = 1.0
    attn_logit_softcap: float | None = None
    final_logit_softcap: float | None = None
