"""Multi-head and grouped-query attention, as a mixer."""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float
from ..architecture import Architecture, RotaryConfig
from ..attention.cache import PagedCache
from ..config import Numerics
from ..distributed.sharding import AXIS, heads_per_device
from ..specs import Specs, matrix, small
from ..state import PagedState
from .linear import make_linear
from .norm import Norm
from .params import Tensors
from .qkv import NativeSplitHeads, SplitHeads
from .step import StepInputs


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    query_scale: float  # multiplies the queries; usually head_size ** -0.5
    rotary: RotaryConfig | None
    window: int | None = None  # the sliding window, which counts the token's own position
    logit_softcap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.kv_heads

    def state(self, devices: int) -> PagedState:
        heads, kv_heads = heads_per_device(self, devices)
        return PagedState(
            heads=heads,
            kv_heads=kv_heads,
            head_size=self.head_size,
            window=self.window,
            logit_softcap=self.logit_softcap,
        )

    def specs(self, arch: Architecture) -> Specs:
        hidden, biased = arch.hidden_size, self.qkv_bias
        heads, kv_heads = (self.heads, self.head_size), (self.kv_heads, self.head_size)
        specs = matrix("query", heads=heads, hidden=hidden, biased=biased)
        specs |= matrix("key", kv_heads=kv_heads, hidden=hidden, biased=biased)
        specs |= matrix("value", kv_heads=kv_heads, hidden=hidden, biased=biased)
        specs |= matrix("out", hidden=hidden, heads=heads, biased=self.out_bias)
        for name in ("query_norm", "key_norm") if self.qk_norm else ():
            specs |= small(name, head_size=self.head_size)
        return specs

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "Attention":
        return Attention(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        heads, kv_heads = heads_per_device(self, devices)
        return 6 * (heads + 2 * kv_heads) * self.head_size  # in float32, and a narrower copy

    def narrowed(self) -> Self:
        return replace(self, heads=2, kv_heads=1, window=None)


class Attention(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, config: AttentionConfig, numerics: Numerics
    ) -> None:
        split_heads = NativeSplitHeads if numerics.native else SplitHeads
        state = config.state(lax.axis_size(AXIS))
        self.qkv = make_linear(tensors, numerics, "query", "key", "value")
        self.split_heads = split_heads(
            tensors, arch, numerics, state, config.query_scale, config.qk_norm
        )
        self.out = make_linear(tensors, numerics, "out", split_inputs=True)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: PagedCache,
        step: StepInputs,
        *,
        norm: Norm | None,
        residual: Array | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], PagedCache]:
        qkv = self.qkv(x, step.num_valid, norm=norm)
        queries, keys, values = self.split_heads(qkv, step.num_valid, step.cos_sin)
        attended, cache = cache.write(keys, values).attend(queries)
        return self.out(attended.reshape(len(x), -1), step.num_valid, residual=residual), cache
