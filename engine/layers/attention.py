"""Multi-head and grouped-query attention, as a mixer."""

from dataclasses import dataclass, replace
from typing import Self

import jax
from flax import nnx

from ...sampling.shapes import Array, Float
from ..architecture import Architecture, RotaryConfig
from ..architecture.specs import Specs, matrix, small
from ..architecture.state import PagedState
from ..attention.cache import PagedCache
from ..config import Numerics
from ..distributed.sharding import heads_per_device
from ..kernels.cpu.heads import gate_heads
from .linear import make_linear
from .norm import Norm
from .params import Tensors, optional_param
from .qkv import NativeSplitHeads, NormAcrossHeads, SplitHeads
from .step import StepInputs


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    query_scale: float  # multiplies the queries; usually head_size ** -0.5
    rotary: RotaryConfig | None  # it rotates two leading columns of a head for each frequency
    window: int | None = None  # the sliding window, which counts the token's own position
    logit_softcap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # an RMSNorm on each head of queries and of keys
    qk_norm_across_heads: bool = False  # one on all of a token's queries, and one on its keys
    value_norm: bool = False  # an RMSNorm with no weight on each head of values
    keys_as_values: bool = False  # the keys' projection gives the values too
    shared_from: int | None = None  # the earlier layer whose keys and values it attends to
    output_gate: bool = False  # the sigmoid of another projection multiplies the attended values
    sinks: bool = False  # each head has a logit that joins the softmax, and adds no value
    # With (beta, period), queries are also multiplied by 1 + beta * log(1 + position // period).
    position_scale: tuple[float, int] | None = None

    @property
    def projections(self) -> tuple[str, ...]:
        """The modules that read the layer's input, in the order in which they are fused."""
        own = ("key",) if self.keys_as_values else ("key", "value")
        gate = ("output_gate",) if self.output_gate else ()
        return "query", *(own if self.shared_from is None else ()), *gate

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
            sinks=self.sinks,
            shared_from=self.shared_from,
        )

    def specs(self, arch: Architecture) -> Specs:
        hidden, size, specs = arch.hidden_size, self.head_size, {}
        for name in self.projections:
            is_kv = name in ("key", "value")
            outputs = (
                {"kv_heads": (self.kv_heads, size)} if is_kv else {"heads": (self.heads, size)}
            )
            specs |= matrix(name, **outputs, hidden=hidden, biased=self.qkv_bias)
        specs |= matrix("out", hidden=hidden, heads=(self.heads, size), biased=self.out_bias)
        for name, heads in ("query", self.heads), ("key", self.kv_heads):
            if self.qk_norm and name in self.projections:
                specs |= small(f"{name}_norm", head_size=size)
            elif self.qk_norm_across_heads:
                specs |= small(f"{name}_norm", all_heads=(heads, size))
        return specs | (small("sinks", heads=self.heads) if self.sinks else {})

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "Attention":
        return Attention(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        heads, kv_heads = heads_per_device(self, devices)
        projected = (1 + self.output_gate) * heads + 2 * kv_heads
        gathered = (self.heads + self.kv_heads) * self.qk_norm_across_heads
        return (6 * projected + 8 * gathered) * self.head_size  # in float32, and a narrower copy

    def narrowed(self) -> Self:
        return replace(self, heads=2, kv_heads=1, window=None)


class Attention(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, config: AttentionConfig, numerics: Numerics
    ) -> None:
        split_heads = NativeSplitHeads if numerics.native else SplitHeads
        self.config, self.native = config, numerics.native
        self.qkv = make_linear(tensors, numerics, *config.projections)
        self.norm_across_heads = (
            NormAcrossHeads(tensors, arch, config, numerics)
            if config.qk_norm_across_heads
            else None
        )
        self.split_heads = split_heads(tensors, arch, config, numerics)
        self.sinks = optional_param(tensors, ("sinks",), "weight")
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
        if self.norm_across_heads is not None:
            qkv = self.norm_across_heads(qkv, step.num_valid)
        queries, keys, values = self.split_heads(qkv, step)
        if self.config.shared_from is None:
            cache = cache.write(keys, values)
        attended, cache = cache.attend(queries, None if self.sinks is None else self.sinks[...])
        y = attended.reshape(len(x), -1)
        if self.config.output_gate and self.native:
            y = gate_heads(y, qkv, step.num_valid)
        elif self.config.output_gate:
            y = y * jax.nn.sigmoid(qkv[:, -y.shape[1] :])
        return self.out(y, step.num_valid, residual=residual), cache
