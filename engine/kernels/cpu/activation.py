"""The activation functions of activation.h."""

from typing import NamedTuple

ACTIVATIONS = None, "silu", "gelu", "gelu_tanh"  # in the order of `Activation`


class ClampedSwiglu(NamedTuple):
    """gpt-oss's gated activation: `gate * sigmoid(alpha * gate) * (up + 1)`.

    First `gate` is cut off above `limit`, and `up` beyond it on both sides.
    """

    alpha: float
    limit: float


Activation = str | ClampedSwiglu


def activation_options(activation: Activation | None) -> tuple[int, float, float]:
    """The `Activation` of activation.h, and then the two fields of its `Clamp`."""
    if isinstance(activation, ClampedSwiglu):
        return len(ACTIVATIONS), activation.alpha, activation.limit
    return ACTIVATIONS.index(activation), 0.0, 0.0
