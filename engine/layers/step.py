"""What every layer may read about the step's tokens."""

from typing import NamedTuple

from ...sampling.shapes import Array, Float, Int
from .rotary import CosSin


class StepInputs(NamedTuple):
    num_valid: Int[Array, ""]  # how many tokens are not padding
    positions: Int[Array, "tokens"]
    cos_sin: CosSin | None  # for the rotary settings of this layer's mixer
    # These two are given only to a model with a `per_layer_input_size`.
    ids: Int[Array, "tokens"] | None = None
    embeddings: Float[Array, "tokens hidden"] | None = None
