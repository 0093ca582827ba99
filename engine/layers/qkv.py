"""Turns the output of the fused QKV projection into the inputs of attention."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import AXIS, all_gather_columns, heads_per_device
from ..kernels.cpu.heads import split_heads
from .norm import Norm, constant_norm, make_norm, norm_weights
from .params import Tensors
from .rotary import apply_rotary
from .step import StepInputs

if TYPE_CHECKING:
    from .attention import AttentionConfig


class SplitHeads(nnx.Module):
    """Splits QKV into heads, applies their norms and RoPE, and scales the queries."""

    def __init__(
        self, tensors: Tensors, arch: Architecture, config: "AttentionConfig", numerics: Numerics
    ) -> None:
        def norm(name: str) -> Norm | None:
            by_head = config.qk_norm and f"{name}.weight" in tensors
            return make_norm(tensors, arch, numerics, name) if by_head else None

        self.config, self.context_length = config, arch.context_length
        self.dtype = "float32" if numerics.native else numerics.dtype
        self.heads, kv_heads = heads_per_device(config, lax.axis_size(AXIS))
        self.kv_heads = kv_heads if config.shared_from is None else 0
        self.query_norm, self.key_norm = norm("query_norm"), norm("key_norm")
        self.value_norm = (
            constant_norm(config.head_size, arch, numerics) if config.value_norm else None
        )

    def __call__(self, qkv: Array, step: StepInputs) -> tuple[Array, Array, Array]:
        """Return the queries, keys and values, each as [tokens, heads, size]."""
        q, k, v = self._split(qkv, step)
        if self.config.position_scale is not None:
            q *= self._position_scales(step.positions, *self.config.position_scale)[:, None, None]
        return q.astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype)

    def _split(self, qkv: Array, step: StepInputs) -> tuple[Array, Array, Array]:
        heads = qkv.reshape(len(qkv), -1, self.config.head_size)
        q, k, rest = jnp.split(heads, [self.heads, self.heads + self.kv_heads], axis=1)
        v = k if self.config.keys_as_values else rest[:, : self.kv_heads]
        q, k, v = (
            x if norm is None else norm(x, step.num_valid)
            for x, norm in ((q, self.query_norm), (k, self.key_norm), (v, self.value_norm))
        )
        if step.cos_sin is not None:
            q, k = apply_rotary(q, step.cos_sin), apply_rotary(k, step.cos_sin)
        return q * self.config.query_scale, k, v

    def _position_scales(
        self, positions: Int[Array, "tokens"], beta: float, period: int
    ) -> Float[Array, "tokens"]:
        table = 1 + beta * np.log1p(np.arange(self.context_length // period + 1))
        return jnp.asarray(table, jnp.float32)[positions // period]


class NativeSplitHeads(SplitHeads):
    def _split(self, qkv: Array, step: StepInputs) -> tuple[Array, Array, Array]:
        config, norms = self.config, (self.query_norm, self.key_norm, self.value_norm)
        return split_heads(
            qkv,
            step.num_valid,
            (self.heads, self.kv_heads, config.head_size),
            [norm_weights(norm) for norm in norms],
            step.cos_sin,
            config.query_scale,
            config.keys_as_values,
        )


class NormAcrossHeads(nnx.Module):
    """OLMo's QK norm, which takes all of a token's queries as one vector, and its keys as another.

    Each device gathers the whole vectors, so that the sums do not depend on the mesh.
    """

    def __init__(
        self, tensors: Tensors, arch: Architecture, config: "AttentionConfig", numerics: Numerics
    ) -> None:
        self.config = config
        self.query_norm = make_norm(tensors, arch, numerics, "query_norm")
        self.key_norm = make_norm(tensors, arch, numerics, "key_norm")

    def __call__(
        self, qkv: Float[Array, "tokens columns"], num_valid: Array
    ) -> Float[Array, "tokens columns"]:
        config, devices = self.config, lax.axis_size(AXIS)
        queries, keys = (count * config.head_size for count in heads_per_device(config, devices))
        shards = all_gather_columns(qkv[:, : queries + keys]).reshape(len(qkv), devices, -1)

        def normed(norm: Norm, shards: Float[Array, "tokens devices own"], copies: int) -> Array:
            distinct = shards[:, ::copies]
            whole = norm(distinct.reshape(len(qkv), -1), num_valid)
            return whole.reshape(distinct.shape)[:, lax.axis_index(AXIS) // copies]

        q = normed(self.query_norm, shards[..., :queries], 1)
        k = normed(self.key_norm, shards[..., queries:], max(1, devices // config.kv_heads))
        return jnp.concatenate([q, k, qkv[:, queries + keys :]], axis=1)
