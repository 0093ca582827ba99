"""Linear layers: one matrix, or one for each expert."""

from ...config import Numerics
from ..params import Tensors
from .cpu import NativeLinear
from .xla import Linear


def make_linear(
    tensors: Tensors,
    numerics: Numerics,
    *names: str,
    split_inputs: bool = False,
    activation: str | None = None,
) -> Linear | NativeLinear:
    """Build the projections in `names` as one layer. `Linear` explains the arguments."""
    linear = NativeLinear if numerics.native else Linear
    return linear(tensors, numerics, *names, split_inputs=split_inputs, activation=activation)
