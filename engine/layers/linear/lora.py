"""LoRA: each token adds the low-rank term of its own adapter to a linear layer's output.

A module holds the factors of every adapter slot among its weights, so loading an adapter only
writes to arrays, and compiles nothing. `with_slots` tells a module which slot each token uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...distributed.sharding import all_gather_columns, all_reduce_products
from ...kernels.cpu.activation import Activation
from ...kernels.cpu.low_rank import Panels, add_low_rank, pack_factors
from ...kernels.matmul import invariant_gpu_dot, needs_invariant_kernel, plain_product
from ..activation import activate
from ..norm import Norm
from ..params import Tensors
from .xla import add_residual

Module = TypeVar("Module")
# Multiplies [..., inputs] by [*experts, inputs, outputs], for a float32 result.
Product = Callable[[Array, Array], Array]
FactorPair = tuple[Float[Array, "*experts rank inputs"], Float[Array, "*experts outputs rank"]]
_STATIC = {"static": True}


@dataclass(frozen=True)
class Projections:
    """Says which of a weight group's factors a `LowRank` holds: here, those of fused modules.

    A subclass rearranges them for a layer that uses its matrix in another form.
    """

    names: tuple[str, ...]

    def factors(self, tensors: Tensors) -> list[FactorPair]:
        return [(tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]) for name in self.names]


@dataclass(frozen=True, kw_only=True)
class Adapters:
    """The base of all that holds adapters' factors. Each subclass is a pytree."""

    slots: Int[Array, "tokens"] | None = None  # `None` adapts no token, as for a head's drafts

    def written(self, slot: Array, tensors: Tensors) -> Self:
        """A copy that has in `slot` the adapter whose factors are in `tensors`."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LowRank(Adapters):
    """Every slot's factors for some fused projections.

    The CPU kernel multiplies a token only by its own. XLA multiplies it by those of all slots, and
    zeroes the other slots' results in between: two plain products, with no gather and no loop.
    There `a` is [*experts, inputs, parts, slots, rank], and each `b` [*experts, slots, rank, out],
    with the ranks' axes joined to the ones before them.
    """

    stack: Any  # `Panels`, or else `a` and a `b` for each part
    source: Projections = field(metadata=_STATIC)
    widths: tuple[int, ...] = field(metadata=_STATIC)
    split_inputs: bool = field(metadata=_STATIC)
    numerics: Numerics = field(metadata=_STATIC)

    @classmethod
    def empty(
        cls, tensors: Tensors, numerics: Numerics, source: Projections, split_inputs: bool = False
    ) -> "LowRank | None":
        """Returns None if the engine keeps no room for adapters on these projections."""
        lora = numerics.lora
        if not (lora and set(source.names) & set(lora.modules)):
            return None
        count, pairs = lora.slots, source.factors(tensors)
        if numerics.native:
            stack = Panels(
                *(jnp.zeros((count, *x.shape), x.dtype) for x in _pack(pairs, split_inputs))
            )
        else:
            *experts, rank, inputs = pairs[0][0].shape
            stack = (
                jnp.zeros((*experts, inputs, len(pairs) * count * rank), numerics.dtype),
                [
                    jnp.zeros((*experts, count * rank, b.shape[-2]), numerics.dtype)
                    for _, b in pairs
                ],
            )
        widths = tuple(b.shape[-2] for _, b in pairs)
        return cls(
            stack=stack, source=source, widths=widths, split_inputs=split_inputs, numerics=numerics
        )

    def written(self, slot: Array, tensors: Tensors) -> Self:
        pairs = self.source.factors(tensors)
        if self.numerics.native:
            new = _pack(pairs, self.split_inputs)
            return replace(
                self, stack=jax.tree.map(lambda x, y: x.at[slot].set(y), self.stack, new)
            )

        def put(stack: Array, factor: Array, start: Array, axis: int) -> Array:
            update = factor.swapaxes(-1, -2).astype(stack.dtype)
            return lax.dynamic_update_slice_in_dim(stack, update, start, stack.ndim + axis)

        (all_a, all_b), rank = self.stack, pairs[0][0].shape[-2]
        for part, (a, _) in enumerate(pairs):
            all_a = put(all_a, a, part * all_b[0].shape[-2] + slot * rank, -1)
        all_b = [put(old, b, slot * rank, -2) for old, (_, b) in zip(all_b, pairs, strict=True)]
        return replace(self, stack=(all_a, all_b))

    def __call__(
        self,
        x: Float[Array, "rows *choices inputs"],
        base: Float[Array, "rows *choices columns"],
        num_valid: Array,
        *,
        activation: Activation | None = None,
        residual: Array | None = None,
        experts: Int[Array, "rows choices"] | None = None,
        product: Product | None = None,
    ) -> Float[Array, "rows *choices outputs"]:
        """Compute `residual + activation(base + the adapters' term)`.

        Where each expert has factors, the CPU kernel needs `experts`, and XLA a `product`.
        """
        if not self.numerics.native:
            product = product or self._product
            y = base if self.slots is None else base + self.term(x, self.slots, product)
            y = activate(y, activation, len(self.widths) == 2) if activation else y
            return add_residual(residual, y)
        return add_low_rank(
            all_gather_columns(x) if self.split_inputs else x,
            base,
            num_valid,
            jnp.full(len(x), -1) if self.slots is None else self.slots,
            self.stack,
            self.widths,
            activation=activation,
            residual=residual,
            experts=experts,
        )

    def term(self, x: Array, slots: Int[Array, "rows"], product: Product) -> Array:
        """The adapters' term alone, in XLA."""
        (all_a, all_b), numerics = self.stack, self.numerics
        assert numerics.lora is not None
        shrunk = product(x.astype(all_a.dtype), all_a)
        shrunk = all_reduce_products(shrunk, numerics) if self.split_inputs else shrunk
        rank = (size := all_b[0].shape[-2]) // numerics.lora.slots
        slots = slots.reshape(-1, *[1] * (shrunk.ndim - 1))

        def expand(own: Array, b: Array) -> Array:
            if not numerics.batch_invariant:
                return product(jnp.where(jnp.arange(size) // rank == slots, own, 0), b)
            # In one long sum, the order of a token's terms would depend on its adapter's slot.
            y = jnp.zeros(())
            for slot, start in enumerate(range(0, size, rank)):
                ranks = slice(start, start + rank)
                y = jnp.where(slots == slot, product(own[..., ranks], b[..., ranks, :]), y)
            return y

        parts = jnp.split(shrunk.astype(all_a.dtype), len(all_b), axis=-1)
        return jnp.concatenate(list(map(expand, parts, all_b)), axis=-1)

    def _product(self, x: Array, weight: Array) -> Array:
        if needs_invariant_kernel(self.numerics):
            return invariant_gpu_dot(x, weight, self.numerics, transposed=False)
        return plain_product(x, weight)


def _pack(pairs: list[FactorPair], split_inputs: bool) -> Panels:
    """As for `NativeLinear`, no sum is split across devices, so each holds the whole of `a`."""
    a = [all_gather_columns(a) if split_inputs else a for a, _ in pairs]
    return pack_factors(a, [b for _, b in pairs])


class AdaptedLinear(nnx.Module):
    """A linear layer of any method, with adapters. The activation must follow their term."""

    def __init__(self, base: Any, lora: LowRank, activation: Activation | None = None) -> None:
        self.base, self.lora, self.activation = base, nnx.data(lora), activation

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        **options: Any,
    ) -> Float[Array, "rows out"]:
        x = x if norm is None else norm(x, num_valid)
        return self.lora(
            x,
            self.base(x, num_valid, **options),
            num_valid,
            activation=self.activation,
            residual=residual,
            experts=options.get("experts"),
        )


def with_slots(module: Module, slots: Int[Array, "tokens"] | None) -> Module:
    """A copy of `module` for tokens with these adapter slots, of which `NO_ADAPTER` is none."""
    return module if slots is None else _map_adapters(lambda x: replace(x, slots=slots), module)


def with_adapter(module: Module, slot: Array, tensors: Tensors) -> Module:
    """A copy of `module` that has in `slot` the adapter whose factors are in `tensors`."""
    return _map_adapters(lambda each: each.written(slot, tensors), module)


def _map_adapters(change: Callable[[Adapters], Adapters], module: Module) -> Module:
    def is_adapters(node: Any) -> bool:
        return isinstance(node, Adapters)

    return jax.tree.map(lambda x: change(x) if is_adapters(x) else x, module, is_leaf=is_adapters)
