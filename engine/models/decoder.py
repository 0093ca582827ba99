"""The decoder, as one device runs it over a ragged batch. The residual stream is float32."""

from functools import partial
from typing import TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture, LayerKind
from ..attention.cache import PagedCache, RecurrentCache
from ..config import Numerics
from ..distributed.sharding import AXIS, all_reduce_sum, all_to_all_rows
from ..kernels.masking import soft_cap
from ..layers.linear import make_linear
from ..layers.norm import make_norm
from ..layers.params import Tensors, optional_param
from ..layers.step import StepInputs
from ..specs import Specs, matrix, small

Hidden = Float[Array, "tokens hidden"]
Cache = TypeVar("Cache", bound=PagedCache | RecurrentCache)


def layer_specs(arch: Architecture, kind: LayerKind) -> Specs:
    norms = ["attention_norm", "mlp_norm"]
    norms += ["attention_post_norm", "mlp_post_norm"] if arch.post_norms else []
    specs = kind.mixer.specs(arch) | kind.mlp.specs(arch)
    for name in norms:
        specs |= small(name, hidden=arch.hidden_size, biased=arch.layer_norm)
    return specs


class Layer(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: LayerKind, numerics: Numerics
    ) -> None:
        norm = partial(make_norm, tensors, arch, numerics)
        self.mixer_norm = norm("attention_norm")
        self.mixer = kind.mixer.build(tensors, arch, numerics)
        self.mixer_post_norm = norm("attention_post_norm") if arch.post_norms else None
        self.mlp_norm = norm("mlp_norm")
        self.mlp = kind.mlp.build(tensors, arch, numerics)
        self.mlp_post_norm = norm("mlp_post_norm") if arch.post_norms else None

    def __call__(self, x: Hidden, cache: Cache, step: StepInputs) -> tuple[Hidden, Cache]:
        """A branch with no post-norm adds itself to the residual stream, in its last product."""
        if self.mixer_post_norm is None or self.mlp_post_norm is None:
            x, cache = self.mixer(x, cache, step, norm=self.mixer_norm, residual=x)
            return self.mlp(x, step.num_valid, norm=self.mlp_norm, residual=x), cache
        mixed, cache = self.mixer(x, cache, step, norm=self.mixer_norm)
        x += self.mixer_post_norm(mixed, step.num_valid)
        y = self.mlp(x, step.num_valid, norm=self.mlp_norm)
        return x + self.mlp_post_norm(y, step.num_valid), cache


def embed_and_head_specs(arch: Architecture) -> Specs:
    vocab, hidden = arch.vocab_size, arch.hidden_size
    specs = matrix("embedding", vocab=vocab, hidden=hidden)
    specs |= small("norm", hidden=hidden, biased=arch.layer_norm)
    if arch.learned_positions:
        specs |= small("positions", positions=arch.context_length, hidden=hidden)
    return specs if arch.tied_embeddings else specs | matrix("head", vocab=vocab, hidden=hidden)


class EmbedAndHead(nnx.Module):
    """The embeddings, the final norm and the LM head. The vocabulary is sharded over devices."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch = arch
        self.embedding = make_linear(tensors, numerics, "embedding")
        self.positions = optional_param(tensors, ("positions",), "weight")
        self.norm = make_norm(tensors, arch, numerics, "norm")
        self.head = None if arch.tied_embeddings else make_linear(tensors, numerics, "head")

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
