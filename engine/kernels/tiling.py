"""Deals uneven work out to a fixed number of places, such as a kernel's grid has."""

from typing import NamedTuple

import jax.numpy as jnp

from ...sampling.shapes import Array, Bool, Int

SMALLEST_PRODUCT = 16  # Triton's least size along any side of a product, and so of a tile


class Dealt(NamedTuple):
    owner: Int[Array, "places"]  # in range even where the place is empty
    nth: Int[Array, "places"]  # among its owner's places
    filled: Bool[Array, "places"]


def sums_before(counts: Int[Array, "n"]) -> Int[Array, "n"]:
    """As a reduction, which on a GPU fuses with its neighbours where `cumsum` would not."""
    index = jnp.arange(len(counts))
    return jnp.where(index < index[:, None], counts, 0).sum(axis=1)


def deal(counts: Int[Array, "owners"], places: int) -> Dealt:
    """Each owner in turn takes `counts` places. There must be enough."""
    place, starts = jnp.arange(places), sums_before(counts)
    owner = jnp.minimum((starts + counts <= place[:, None]).sum(axis=1), len(counts) - 1)
    return Dealt(owner, place - starts[owner], place < counts.sum())
