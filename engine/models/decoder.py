"""The decoder, as one device runs it over a flat batch. The residual stream is float32."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..attention.interface import Backend
from ..attention.rules import soft_cap
from ..mesh import AXIS, columns_to_rows, heads_per_device, sum_over_devices
from .architecture import Architecture, LayerKind
from .experts import Experts
from .layers import Linear, Mlp, Norm, Numerics, Tensors, optional
from .rotary import Rotation, rotate

Hidden = Float[Array, "tokens hidden"]


class Layer(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: LayerKind, numerics: Numerics
    ) -> None:
        def norm_if(present: bool, name: str) -> Norm | None:
            return Norm(tensors, arch, name) if present else None

        self.arch, self.kind, self.dtype = arch, kind, numerics.dtype
        self.attention_norm = Norm(tensors, arch, "attention_norm")
        self.qkv = Linear(tensors, numerics, "query", "key", "value")
        self.query_norm = norm_if(arch.qk_norm, "query_norm")
        self.key_norm = norm_if(arch.qk_norm, "key_norm")
        self.out = Linear(tensors, numerics, "out", split_inputs=True)
        self.attention_post_norm = norm_if(arch.post_norms, "attention_post_norm")
        self.mlp_norm = Norm(tensors, arch, "mlp_norm")
        self.mlp = (Experts if kind.sparse else Mlp)(tensors, arch, numerics)
        self.mlp_post_norm = norm_if(arch.post_norms, "mlp_post_norm")

    def __call__(
        self, x: Hidden, cache: Array, rotation: Rotation | None, backend: Backend, plan: Any
    ) -> tuple[Hidden, Array]:
        arch = self.arch
        heads, kv_heads = heads_per_device(arch, lax.axis_size(AXIS))
        qkv = self.qkv(self.attention_norm(x)).reshape(x.shape[0], -1, arch.head_size)
        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=1)
        q, k = _normed(q, self.query_norm), _normed(k, self.key_norm)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, k, v = (each.astype(self.dtype) for each in (q * arch.query_scale, k, v))
        attended, cache = backend.attend(q, k, v, cache, plan, self.kind.window, arch.attention_cap)
        x = x + _normed(self.out(attended.reshape(x.shape[0], -1)), self.attention_post_norm)
        return x + _normed(self.mlp(self.mlp_norm(x)), self.mlp_post_norm), cache


def _normed(x: Array, norm: Norm | None) -> Array:
    return x if norm is None else norm(x)


class Ends(nnx.Module):
    """What lies before and after the layers. A device holds a run of the vocabulary."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch = arch
        self.embedding = Linear(tensors, numerics, "embedding")
        self.positions = optional(tensors, ("positions",), "weight")
        self.norm = Norm(tensors, arch, "norm")
        self.head = None if arch.tied_embeddings else Linear(tensors, numerics, "head")

    def embed(self, ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Hidden:
        table, scale = self.embedding.weight[...], self.embedding.scale
        owner, row = jnp.divmod(ids, table.shape[0])
        x = table[row].astype(jnp.float32) * (1 if scale is None else scale[...][row, None])
        x = sum_over_devices(jnp.where((owner == lax.axis_index(AXIS))[:, None], x, 0))
        x = x * self.arch.embedding_scale
        return x if self.positions is None else x + self.positions[...][positions]

    def logits(self, x: Hidden) -> Float[Array, "own_rows vocab"]:
        """For this device's share of the rows, so that the devices share the sampling too."""
        head = self.embedding if self.head is None else self.head
        # Rounding this one input to 8 bits costs as much perplexity as rounding all the others.
        logits = columns_to_rows(head(self.norm(x), fine=True))[:, : self.arch.vocab_size]
        return soft_cap(logits, self.arch.logit_cap)
