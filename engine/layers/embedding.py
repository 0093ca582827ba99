"""Embeddings whose vocabulary is sharded over devices, and Gemma 4's for each layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..architecture.specs import Specs, matrix, small
from ..config import Numerics
from ..distributed.sharding import AXIS, all_reduce_sum
from .linear import Linear, NativeLinear, make_linear
from .linear.lora import Adapters, FactorPair, LowRank, Projections
from .norm import make_norm
from .params import Tensors
from .scaling import scale_and_add
from .step import StepInputs


def look_up(table: Linear | NativeLinear, ids: Int[Array, "tokens"]) -> Float[Array, "tokens size"]:
    return _from_owner(table.lookup, table.outputs, ids)


def _from_owner(lookup: Callable[[Array], Array], rows_per_device: int, ids: Array) -> Array:
    owner, row = jnp.divmod(ids, rows_per_device)
    return all_reduce_sum(jnp.where((owner == lax.axis_index(AXIS))[:, None], lookup(row), 0))


@dataclass(frozen=True)
class _SecondFactor(Projections):
    """The first factor has been looked up already, so an identity stands in for it."""

    def factors(self, tensors: Tensors) -> list[FactorPair]:
        return [(jnp.eye(len(a)), b) for a, b in super().factors(tensors)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class EmbeddingLora(Adapters):
    table: Float[Array, "slots vocab rank"]
    expand: LowRank

    @classmethod
    def empty(cls, tensors: Tensors, numerics: Numerics) -> "EmbeddingLora | None":
        expand = LowRank.empty(tensors, numerics, _SecondFactor(("embedding",)))
        if expand is None or numerics.lora is None:
            return None
        shape = numerics.lora.slots, *tensors["embedding.lora_a"].T.shape
        return cls(table=jnp.zeros(shape), expand=expand)

    def written(self, slot: Array, tensors: Tensors) -> Self:
        table = self.table.at[slot].set(tensors["embedding.lora_a"].T)
        return replace(self, table=table, expand=self.expand.written(slot, tensors))

    def __call__(
        self, ids: Int[Array, "tokens"], base: Float[Array, "tokens size"]
    ) -> Float[Array, "tokens size"]:
        shrunk = _from_owner(lambda row: self.table[self.slots, row], self.table.shape[1], ids)
        return replace(self.expand, slots=self.slots)(shrunk, base, jnp.int32(len(ids)))


def per_layer_input_specs(arch: Architecture) -> Specs:
    """Only the table is sharded: the products are too small to be worth a collective."""
    hidden, size = arch.hidden_size, arch.per_layer_input_size
    return (
        matrix("per_layer_embedding", vocab=arch.vocab_size, per_layer=size)
        | matrix("per_layer_projection", per_layer=size, hidden=hidden)
        | small("per_layer_projection_norm", per_layer=size)
        | matrix("per_layer_gate", per_layer=size, hidden=hidden)
        | matrix("per_layer_out", hidden=hidden, per_layer=size)
        | small("per_layer_post_norm", hidden=hidden)
    )


class PerLayerInput(nnx.Module):
    """A layer's third branch, in which the residual stream gates another embedding of the token.

    That embedding is a row of the layer's own table, plus a projection of the model's embedding.
    """

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.numerics = numerics
        self.embedding = make_linear(tensors, numerics, "per_layer_embedding")
        self.projection = make_linear(tensors, numerics, "per_layer_projection")
        # The model divides the projection by sqrt(hidden) before its norm, which only scales eps.
        # It divides the sum of the two terms by sqrt(2), which is folded into each.
        eps = arch.norm_eps * arch.hidden_size
        self.projection_norm = make_norm(
            tensors, arch, numerics, "per_layer_projection_norm", eps=eps, scale=0.5**0.5
        )
        self.embedding_scale = (arch.per_layer_input_size / 2) ** 0.5
        self.gate = make_linear(tensors, numerics, "per_layer_gate", activation=arch.activation)
        self.out = make_linear(tensors, numerics, "per_layer_out")
        self.post_norm = make_norm(tensors, arch, numerics, "per_layer_post_norm")

    def __call__(
        self, x: Float[Array, "tokens hidden"], step: StepInputs
    ) -> Float[Array, "tokens hidden"]:
        assert step.ids is not None
        assert step.embeddings is not None
        num_valid, own = step.num_valid, look_up(self.embedding, step.ids)
        projected = self.projection_norm(self.projection(step.embeddings, num_valid), num_valid)
        inputs = scale_and_add(own, self.embedding_scale, projected, num_valid, self.numerics)
        return self.post_norm(self.out(self.gate(x, num_valid) * inputs, num_valid), num_valid)
