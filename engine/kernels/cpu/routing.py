"""The kernels of routing.h, which choose experts and sum their outputs."""

from ....sampling.shapes import Array, Float, Int
from .call import call, floats, ints


def route(
    logits: Float[Array, "rows experts"], num_valid: Array, choices: int, renormalize: bool
) -> tuple[Float[Array, "rows choices"], Int[Array, "rows choices"]]:
    """Return the routing weights and the ids of each row's top `choices` experts."""
    results = floats(len(logits), choices), ints(len(logits), choices)
    return call("route", results, logits, num_valid, options=[renormalize])


def mix(
    outputs: Float[Array, "rows choices size"],
    topk_weights: Float[Array, "rows choices"],
    num_valid: Array,
) -> Float[Array, "rows size"]:
    """Sum each row's expert outputs, weighted by its routing weights."""
    return call("mix", floats(len(outputs), outputs.shape[2]), outputs, topk_weights, num_valid)
