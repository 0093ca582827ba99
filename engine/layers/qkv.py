"""Turns the output of the fused QKV projection into the inputs of attention."""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import AXIS, heads_per_device
from .norm import Norm
from .params import Tensors
from .rotary import CosSin, apply_rotary


class SplitHeads(nnx.Module):
    """Splits QKV into heads, applies QK norm and RoPE, and scales the queries."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch, self.dtype = arch, numerics.dtype
        self.query_norm = Norm(tensors, arch, "query_norm") if arch.qk_norm else None
        self.key_norm = Norm(tensors, arch, "key_norm") if arch.qk_norm else None

    def __call__(
        self, qkv: Array, num_valid: Array, cos_sin: CosSin | None
    ) -> tuple[Array, Array, Array]:
        """Return the queries, keys and values, each as [tokens, heads, size]."""
        arch = self.arch
        heads, kv_heads = heads_per_device(arch, lax.axis_size(AXIS))
        q, k, v = jnp.split(qkv.reshape(len(qkv), -1, arch.head_size), [heads, heads + kv_heads], 1)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q, num_valid), self.key_norm(k, num_valid)
        if cos_sin is not None:
            q, k = apply_rotary(q, cos_sin), apply_rotary(k, cos_sin)
        return (q * arch.query_scale).astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype)
