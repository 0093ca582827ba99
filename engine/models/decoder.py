"""The decoder, as one device runs it over a ragged batch. The residual stream is float32."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture, LayerKind
from ..attention.backend import AttentionBackend
from ..config import Numerics
from ..distributed.sharding import AXIS, all_reduce_sum, all_to_all_rows
from ..kernels.masking import soft_cap
from ..layers.cpu import NativeLinear, NativeNorm, NativeSparseMoe, NativeSplitHeads
from ..layers.linear import Linear
from ..layers.mlp import Mlp
from ..layers.moe import SparseMoe
from ..layers.norm import Norm
from ..layers.params import Tensors, optional_param
from ..layers.qkv import SplitHeads
from ..layers.rotary import CosSin

Hidden = Float[Array, "tokens hidden"]


class Modules(NamedTuple):
    """The layer classes that a decoder is built from: the XLA ones or the native CPU ones."""

    linear: type[Linear | NativeLinear]
    norm: type[Norm]
    split_heads: type[SplitHeads]
    moe: type[SparseMoe | NativeSparseMoe]

    @classmethod
    def of(cls, numerics: Numerics) -> "Modules":
        if numerics.native:
            return cls(NativeLinear, NativeNorm, NativeSplitHeads, NativeSparseMoe)
        return cls(Linear, Norm, SplitHeads, SparseMoe)


class Layer(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: LayerKind, numerics: Numerics
    ) -> None:
        modules = Modules.of(numerics)
        norm = partial(modules.norm, tensors, arch)
        self.arch, self.kind = arch, kind
        self.attention_norm = norm("attention_norm")
        self.qkv = modules.linear(tensors, numerics, "query", "key", "value")
        self.split_heads = modules.split_heads(tensors, arch, numerics)
        self.out = modules.linear(tensors, numerics, "out", split_inputs=True)
        self.attention_post_norm = norm("attention_post_norm") if arch.post_norms else None
        self.mlp_norm = norm("mlp_norm")
        self.mlp = (
            modules.moe(tensors, arch, numerics)
            if kind.sparse
            else Mlp(tensors, arch, numerics, modules.linear)
        )
        self.mlp_post_norm = norm("mlp_post_norm") if arch.post_norms else None

    def __call__(
        self,
        x: Hidden,
        num_valid: Array,
        cache: Array,
        cos_sin: CosSin | None,
        backend: AttentionBackend,
        plan: Any,
    ) -> tuple[Hidden, Array]:
        def add(x: Hidden, branch: Callable[..., Hidden], post_norm: Norm | None) -> Hidden:
            """Add a branch to the residual stream. Without a post-norm, it fuses the addition."""
            return branch(residual=x) if post_norm is None else x + post_norm(branch(), num_valid)

        qkv = self.qkv(x, num_valid, norm=self.attention_norm)
        q, k, v = self.split_heads(qkv, num_valid, cos_sin)
        window, logit_softcap = self.kind.window, self.arch.attn_logit_softcap
        attended, cache = backend.attend(q, k, v, cache, plan, window, logit_softcap)
        out = partial(self.out, attended.reshape(len(x), -1), num_valid)
        x = add(x, out, self.attention_post_norm)
        mlp = partial(self.mlp, x, num_valid, norm=self.mlp_norm)
        return add(x, mlp, self.mlp_post_norm), cache


class EmbedAndHead(nnx.Module):
    """The embeddings, the final norm and the LM head. The vocabulary is sharded over devices."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch, modules = arch, Modules.of(numerics)
        self.embedding = modules.linear(tensors, numerics, "embedding")
        self.positions = optional_param(tensors, ("positions",), "weight")
        self.norm = modules.norm(tensors, arch, "norm")
        self.head = None if arch.tied_embeddings else modules.linear(tensors, numerics, "head")

    def embed(self, ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Hidden:
        owner, row = jnp.divmod(ids, self.embedding.outputs)
        x = self.embedding.lookup(row)
        x = all_reduce_sum(jnp.where((owner == lax.axis_index(AXIS))[:, None], x, 0))
        x = x * self.arch.embedding_scale
        return x if self.positions is None else x + self.positions[...][positions]

    def logits(self, x: Hidden, num_valid: Array) -> Float[Array, "own_rows vocab"]:
        """Return all logits for this device's rows, since sampling is sharded by row."""
        head = self.embedding if self.head is None else self.head
        # Quantizing the head's input to 8 bits costs as much perplexity as all the others together.
        logits = all_to_all_rows(head(x, num_valid, norm=self.norm, high_precision=True))
        return soft_cap(logits[:, : self.arch.vocab_size], self.arch.final_logit_softcap)
