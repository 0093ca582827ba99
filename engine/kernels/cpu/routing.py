"""The kernels of routing.h, which choose experts and sum their outputs."""

from ....sampling.shapes import Array, Float, Int
from .call import call, floats, ints


def route(
    logits: Float[Array, "rows experts"],
    num_valid: Array,
    choices: int,
    renormalize: bool,
    *,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),
    correction: Float[Array, "experts"] | None = None,
    expert_scales: Float[Array, "experts"] | None = None,
) -> tuple[Float[Array, "rows choices"], Int[Array, "rows choices"]]:
    """Return the routing weights and the ids of each row's top `choices` experts.

    The scores are the logits' softmax. With a `correction` they are sigmoids, and the choice goes
    by score plus correction. `groups` counts the groups of experts, and those that a row may use.
    """
    results = floats(len(logits), choices), ints(len(logits), choices)
    arrays = logits, num_valid, correction, expert_scales
    return call("route", results, *arrays, options=[renormalize, scale, *groups])


def mix(
    outputs: Float[Array, "rows choices size"],
    topk_weights: Float[Array, "rows choices"],
    num_valid: Array,
) -> Float[Array, "rows size"]:
    """Sum each row's expert outputs, weighted by its routing weights."""
    return call("mix", floats(len(outputs), outputs.shape[2]), outputs, topk_weights, num_valid)


def add_gated(
    routed: Array,
    shared: Array,
    x: Array,
    gate: Float[Array, "size"],
    num_valid: Array,
    offsets: Float[Array, "rows 1"] | None = None,
) -> Float[Array, "rows size"]:
    """Compute `routed + sigmoid(x @ gate + offsets) * shared`, for three arrays of [rows, size]."""
    return call("add_gated", floats(*routed.shape), routed, shared, x, gate, offsets, num_valid)
