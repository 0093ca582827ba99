"""The activation functions of activation.h."""

ACTIVATIONS = None, "silu", "gelu", "gelu_tanh"  # in the order of `Activation`
