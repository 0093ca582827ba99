"""Linear layers that are built of others, on any backend. Neither rounds anything by batch."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...distributed.sharding import all_gather_columns
from ..norm import Norm
from .xla import add_residual


class JoinedLinear(nnx.Module):
    """Projections of one input whose methods differ, so that they cannot share a product."""

    def __init__(self, parts: list[Any], gated: bool) -> None:
        self.parts, self.gated = nnx.List(parts), gated

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        residual: Array | None = None,
        **options: Any,
    ) -> Float[Array, "rows out"]:
        ys = [part(x, num_valid, **options) for part in self.parts]
        return add_residual(residual, ys[0] * ys[1] if self.gated else jnp.concatenate(ys, -1))


class ReorderedLinear(nnx.Module):
    """A matrix whose columns take the inputs in another `order`, from any device if `split`."""

    def __init__(self, linear: Any, order: Int[Array, "in"], split: bool) -> None:
        self.linear, self.order, self.split = linear, nnx.Param(order), split

    def __call__(
        self,
        x: Float[Array, "rows in"],
        num_valid: Array,
        *,
        norm: Norm | None = None,
        **options: Any,
    ) -> Float[Array, "rows out"]:
        x = x if norm is None else norm(x, num_valid)
        x = all_gather_columns(x) if self.split else x
        return self.linear(jnp.take(x, self.order[...], axis=-1, mode="clip"), num_valid, **options)
