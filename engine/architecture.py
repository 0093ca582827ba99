"""The figures that define a decoder, whichever family they came from."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class LayerKind:
    """All that may differ between the layers of one model."""

    rotary: Rotary | None
    window: int | None = None  # a token sees this many positions, its own included
    sparse: bool = False  # it has experts in place of one MLP


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int
    experts_per_token: int
    intermediate_size: int
    normalised: bool  # the weights of the chosen experts are scaled to sum to 1


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerKind, ...]
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_eps: float
    query_scale: float
    tied_embeddings: bool
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True
    moe: MoeConfig | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    centred_norms: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to the stored weight of each norm
    qk_norm: bool = False
    post_norms: bool = False  # on the outputs of attention and of the MLP
    learned_positions: bool = False
    embedding_scale: float = 1.0
    attn_logit_softcap: float | None = None
    final_logit_softcap: float | None = None
