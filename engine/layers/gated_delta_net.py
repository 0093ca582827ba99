"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5, as a mixer.

attention/delta_rule/backend.py gives what happens between its projections.
"""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float
from ..architecture import Architecture
from ..architecture.specs import Specs, matrix, small
from ..architecture.state import RecurrentState
from ..attention.cache import RecurrentCache
from ..attention.delta_rule.backend import DeltaRule, DeltaShape, DeltaWeights
from ..attention.delta_rule.gpu import GpuDeltaRule
from ..attention.delta_rule.xla import XlaDeltaRule
from ..config import Numerics
from ..distributed.sharding import AXIS, heads_per_device
from ..kernels.cpu.delta_rule import NativeDeltaRule
from .linear import make_linear
from .norm import Norm
from .params import Tensors, concat_tensors
from .step import StepInputs

QKV = "delta_query", "delta_key", "delta_value"
CONVOLUTIONS = "query_convolution", "key_convolution", "value_convolution"


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig:
    key_heads: int  # of queries too. They are sharded as attention's KV heads are.
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the width of the convolution

    @property
    def rotary(self) -> None:
        return None

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.value_heads, self.key_heads

    def shape(self, devices: int) -> DeltaShape:
        value_heads, key_heads = heads_per_device(self, devices)
        return DeltaShape(key_heads, value_heads, self.key_size, self.value_size, self.taps)

    def rule(self, devices: int, numerics: Numerics) -> DeltaRule:
        shape = self.shape(devices)
        if numerics.native:
            return NativeDeltaRule(shape)
        if numerics.kernels == "gpu":
            return GpuDeltaRule(
                shape, numerics.dtype, numerics.platform == "cpu", numerics.batch_invariant
            )
        return XlaDeltaRule(shape, numerics.dtype, numerics.batch_invariant)

    def state(self, devices: int) -> RecurrentState:
        return self.shape(devices).state

    def specs(self, arch: Architecture) -> Specs:
        hidden, heads = arch.hidden_size, self.value_heads
        keys, values = (self.key_heads, self.key_size), (heads, self.value_size)
        return (
            matrix("delta_query", kv_heads=keys, hidden=hidden)
            | matrix("delta_key", kv_heads=keys, hidden=hidden)
            | matrix("delta_value", heads=values, hidden=hidden)
            | matrix("delta_gate", heads=values, hidden=hidden)
            | matrix("delta_beta", heads=heads, hidden=hidden)
            | matrix("delta_time", heads=heads, hidden=hidden)
            | small("query_convolution", kv_heads=keys, taps=self.taps)
            | small("key_convolution", kv_heads=keys, taps=self.taps)
            | small("value_convolution", heads=values, taps=self.taps)
            | small("delta_log_rate", heads=heads)
            | small("delta_time_bias", heads=heads)
            | small("delta_norm", head_size=self.value_size)
            | matrix("delta_out", hidden=hidden, heads=values)
        )

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "GatedDeltaNet":
        return GatedDeltaNet(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        shape = self.shape(devices)
        # In float32: queries, keys and values before and after the convolution, gates and outputs.
        return 4 * (2 * shape.channels + 3 * shape.value_heads * shape.value_size)

    def narrowed(self) -> Self:
        return replace(self, key_heads=1, value_heads=2)


class GatedDeltaNet(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, config: GatedDeltaNetConfig, numerics: Numerics
    ) -> None:
        def floats(*names: str) -> Array:
            return concat_tensors(tensors, names, "weight", "float32")

        self.rule, self.eps = nnx.static(config.rule(lax.axis_size(AXIS), numerics)), arch.norm_eps
        self.qkvz = make_linear(tensors, numerics, *QKV, "delta_gate")
        # Quantized checkpoints leave these two as they are, so they are a product of their own.
        self.ba = make_linear(tensors, numerics, "delta_beta", "delta_time")
        self.convolution = nnx.Param(floats(*CONVOLUTIONS).T)
        self.log_rate = nnx.Param(floats("delta_log_rate"))
        self.time_bias = nnx.Param(floats("delta_time_bias"))
        self.norm = nnx.Param(floats("delta_norm"))  # the family's `norm_offset` does not apply
        self.out = make_linear(tensors, numerics, "delta_out", split_inputs=True)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: RecurrentCache,
        step: StepInputs,
        *,
        norm: Norm | None,
        residual: Array | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], RecurrentCache]:
        weights = DeltaWeights(
            self.convolution[...], self.log_rate[...], self.time_bias[...], self.norm[...], self.eps
        )
        qkvz, ba = (linear(x, step.num_valid, norm=norm) for linear in (self.qkvz, self.ba))
        mixed, cache = self.rule(qkvz, ba, weights, cache)
        return self.out(mixed, step.num_valid, residual=residual), cache
