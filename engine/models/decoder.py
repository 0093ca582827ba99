"""The decoder, over a flat batch of tokens. The residual stream is float32 whatever the weights."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...sampling.shapes import Array, Float, Int
from ..attention.interface import Backend
from .architecture import Architecture
from .layers import Linear, RMSNorm, project
from .rotary import Rotation, rotate

Hidden = Float[Array, "tokens hidden"]


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, dtype: DTypeLike) -> None:
        self.arch = arch
        hidden, size = arch.hidden_size, arch.head_size
        self.attention_norm = RMSNorm(hidden, arch.norm_eps)
        self.qkv = Linear(
            hidden, (arch.heads + 2 * arch.kv_heads) * size, arch.attention_bias, dtype
        )
        self.out = Linear(arch.heads * size, hidden, arch.attention_bias, dtype)
        self.mlp_norm = RMSNorm(hidden, arch.norm_eps)
        self.gate_up = Linear(hidden, 2 * arch.mlp_size, arch.mlp_bias, dtype)
        self.down = Linear(arch.mlp_size, hidden, arch.mlp_bias, dtype)

    def __call__(
        self, x: Hidden, cache: Array, rotation: Rotation, backend: Backend, plan: Any
    ) -> tuple[Hidden, Array]:
        arch, dtype = self.arch, self.qkv.weight.dtype
        heads = self.qkv(self.attention_norm(x)).reshape(x.shape[0], -1, arch.head_size)
        q, k, v = jnp.split(heads, [arch.heads, arch.heads + arch.kv_heads], axis=1)
        q, k = rotate(q, rotation) * arch.head_size**-0.5, rotate(k, rotation)
        attended, cache = backend.attend(
            q.astype(dtype), k.astype(dtype), v.astype(dtype), cache, plan
        )
        x = x + self.out(attended.reshape(x.shape[0], -1))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), cache


class Ends(nnx.Module):
    """What lies before and after the layers. The two may share their matrix."""

    def __init__(self, arch: Architecture, dtype: DTypeLike) -> None:
        shape = (arch.vocab_size, arch.hidden_size)
        self.embedding = nnx.Param(jnp.zeros(shape, dtype))
        self.norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.head = None if arch.tied_embeddings else nnx.Param(jnp.zeros(shape, dtype))

    def embed(self, ids: Int[Array, "tokens"]) -> Hidden:
        return self.embedding[...][ids].astype(jnp.float32)

    def logits(self, x: Hidden) -> Float[Array, "tokens vocab"]:
        return project(self.norm(x), (self.embedding if self.head is None else self.head)[...])


class Decoder(nnx.Module):
    """Built abstractly and then filled with weights. `Programs` runs its parts in order."""

    def __init__(self, arch: Architecture, dtype: DTypeLike) -> None:
        self.arch = arch
        self.ends = Ends(arch, dtype)
        self.layers = nnx.List([Layer(arch, dtype) for _ in range(arch.layers)])
