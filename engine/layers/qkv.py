"""Turns the output of the fused QKV projection into the inputs of attention."""

import jax.numpy as jnp
from flax import nnx

from ...sampling.shapes import Array
from ..architecture import Architecture
from ..config import Numerics
from ..kernels.cpu.heads import split_heads
from ..state import PagedState
from .norm import Norm, norm_weights
from .params import Tensors
from .rotary import CosSin, apply_rotary


class SplitHeads(nnx.Module):
    """Splits QKV into heads, applies QK norm and RoPE, and scales the queries."""

    def __init__(
        self,
        tensors: Tensors,
        arch: Architecture,
        numerics: Numerics,
        state: PagedState,
        query_scale: float,
        qk_norm: bool,
    ) -> None:
        self.heads, self.head_size = (state.heads, state.kv_heads), state.head_size
        self.query_scale, self.dtype = query_scale, numerics.dtype
        self.query_norm = Norm(tensors, arch, "query_norm") if qk_norm else None
        self.key_norm = Norm(tensors, arch, "key_norm") if qk_norm else None

    def __call__(
        self, qkv: Array, num_valid: Array, cos_sin: CosSin | None
    ) -> tuple[Array, Array, Array]:
        """Return the queries, keys and values, each as [tokens, heads, size]."""
        heads, kv_heads = self.heads
        q, k, v = jnp.split(qkv.reshape(len(qkv), -1, self.head_size), [heads, heads + kv_heads], 1)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q, num_valid), self.key_norm(k, num_valid)
        if cos_sin is not None:
            q, k = apply_rotary(q, cos_sin), apply_rotary(k, cos_sin)
        return (q * self.query_scale).astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype)


class NativeSplitHeads(SplitHeads):
    def __call__(
        self, qkv: Array, num_valid: Array, cos_sin: CosSin | None
    ) -> tuple[Array, Array, Array]:
        norms = norm_weights(self.query_norm), norm_weights(self.key_norm)
        return split_heads(qkv, num_valid, self.heads, norms, cos_sin, self.query_scale)
