"""The norm kernel of rowwise.h."""

from typing import NamedTuple

from ....sampling.shapes import Array, Float
from .call import call, floats


class NormWeights(NamedTuple):
    """The weights of LayerNorm if there is a bias, or else of RMSNorm. No weight means no norm."""

    weight: Float[Array, "size"] | None = None
    bias: Float[Array, "size"] | None = None
    eps: float = 0.0


def normalise(x: Float[Array, "rows size"], num_valid: Array, norm: NormWeights) -> Array:
    return call("norm", floats(*x.shape), x, num_valid, norm.weight, norm.bias, options=[norm.eps])
