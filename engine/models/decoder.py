"""The decoder, as one device runs it over a flat batch. The residual stream is float32."""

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
    """The classes that a decoder is built from."""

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
        live: Array,
        cache: Array,
        rotation: CosSin | None,
        backend: AttentionBackend,
        plan: Any,
    ) -> tuple[Hidden, Array]:
        def add(x: Hidden, branch: Callable[..., Hidden], post_norm: Norm | None) -> Hidden:
            return branch(residual=x) if post_norm is None else x + post_norm(branch(), live)

        q, k, v = self.split_heads(self.qkv(x, live, norm=self.attention_norm), live, rotation)
        window, logit_softcap = self.kind.window, self.arch.attn_logit_softcap
        attended, cache = backend.attend(q, k, v, cache, plan, window, logit_softcap)
        x = add(x, partial(self.out, attended.reshape(len(x), -1), live), self.attention_post_norm)
        return add(x, partial(self.mlp, x, live, norm=self.mlp_norm), self.mlp_post_norm), cache


class EmbedAndHead(nnx.Module):
    """What lies before and after the layers. A device holds a run of the vocabulary."""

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

    def logits(self, x: Hidden, live: Array) -> Float[Array, "own_rows vocab"]:
        """For this device's share of the rows, so that the devices share the sampling too."""
        head = self.embedding if self.head is None else self.head
        # Rounding this one input to 8 bits costs as much perplexity as rounding all the others.
        logits = all_to_all_rows(head(x, live, norm=self.norm, fine=True))
        return soft_cap(logits[:, : self.arch.vocab_size], self.arch.final_logit_softcap)
