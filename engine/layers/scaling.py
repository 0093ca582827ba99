"""Scales activations that are then added to others."""

from ...sampling.shapes import Array, Float
from ..config import Numerics
from ..kernels.cpu.rowwise import multiply_add


def scale_and_add(
    x: Float[Array, "tokens size"],
    factor: Float[Array, "1"] | float,
    addend: Float[Array, "tokens size"] | None,
    num_valid: Array,
    numerics: Numerics,
) -> Float[Array, "tokens size"]:
    if numerics.native:
        return multiply_add(x, factor, addend, num_valid)
    return x * factor if addend is None else x * factor + addend
