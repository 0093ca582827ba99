"""Compares a backend's delta rule with the recurrence in NumPy, on the first local device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..cache import RecurrentCache, RecurrentMetadata
from ..self_test import DRAFT_TOKENS, count_leading
from .backend import DeltaRule, DeltaShape, DeltaWeights

TOKENS, ROWS, ENTRIES = 192, 12, 16  # every step is padded to these sizes
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}  # outputs are of order 1


class Row(NamedTuple):
    """Tokens `start` to `stop` of one sequence, which goes on from the state in entry `read`."""

    sequence: int
    start: int
    stop: int
    read: int
    writes: dict[int, int]  # the entry for the state after this many of the sequence's tokens


# The second step goes on from every state that the first one stored. Among its rows are decodes
# and prefills, in place and not, and some that are shorter than the convolution.
STEPS = (
    (
        Row(0, 0, 1, 0, {1: 1}),
        Row(1, 0, 150, 0, {2: 2, 64: 3, 100: 4, 101: 5, 150: 6}),
        Row(2, 0, 1, 0, {1: 7}),
        Row(3, 0, 30, 0, {30: 8}),
    ),
    (
        Row(0, 1, 2, 1, {2: 1}),
        Row(1, 64, 65, 3, {65: 9}),
        Row(1, 2, 7, 2, {7: 2}),
        Row(1, 64, 130, 3, {130: 10}),
        Row(1, 100, 104, 4, {104: 4}),
        Row(1, 101, 105, 5, {105: 5}),
        Row(1, 150, 152, 6, {151: 11, 152: 6}),
        Row(2, 1, 66, 7, {66: 7}),
        Row(3, 30, 31, 8, {31: 8}),
    ),
    (
        Row(0, 2, 3, 1, {3: 1}),
        Row(1, 65, 66, 9, {66: 9}),
        Row(1, 151, 155, 11, {155: 11}),
        Row(1, 152, 156, 6, {156: 6}),
    ),
)
# A row with drafts stores the state after each token, and the next step goes on from any of
# them. Two here store only their last, as a draft model's may, and one starts a sequence.
DRAFT_STEPS = (
    (Row(0, 0, 1, 0, {1: 1}), Row(2, 0, 4, 0, {4: 3}), Row(1, 0, 70, 0, {70: 2})),
    (
        Row(0, 1, 2, 1, {2: 1}),
        Row(1, 70, 76, 2, {71: 4, 72: 5, 73: 6, 74: 7, 75: 8, 76: 9}),
        Row(2, 4, 6, 3, {5: 10, 6: 3}),
        Row(3, 0, 20, 0, {20: 11}),
    ),
    (
        Row(1, 71, 72, 4, {72: 4}),
        Row(1, 73, 77, 6, {74: 12, 75: 13, 76: 14, 77: 6}),
        Row(1, 76, 81, 9, {81: 9}),
        Row(2, 5, 7, 10, {6: 15, 7: 2}),
        Row(2, 6, 20, 3, {20: 3}),
    ),
)


class Problem(NamedTuple):
    qkvz: np.ndarray  # [sequences, tokens, width], as is the next
    ba: np.ndarray
    weights: DeltaWeights


def draw_problem(shape: DeltaShape, sequences: int = 4, tokens: int = 160) -> Problem:
    """The heads' memories range from a few tokens to hundreds."""
    rng, heads = np.random.default_rng(0), shape.value_heads

    def normal(*size: int) -> Any:
        return rng.standard_normal(size, np.float32)

    log_rate: Any = np.linspace(-6, -1, heads, dtype=np.float32)
    taps, norm = normal(shape.taps, shape.channels) / 2, 1 + normal(shape.value_size) / 8
    return Problem(
        normal(sequences, tokens, shape.channels + heads * shape.value_size),
        normal(sequences, tokens, 2 * heads),
        DeltaWeights(taps, log_rate, normal(heads), norm, 1e-3),
    )


def recurrence(shape: DeltaShape, problem: Problem) -> np.ndarray:
    """Compute every sequence's outputs in float64, one token at a time."""

    def silu(x: np.ndarray) -> np.ndarray:
        return x / (1 + np.exp(-x))

    def unit(x: np.ndarray) -> np.ndarray:
        x = x.reshape(sequences, tokens, shape.key_heads, 1, -1)
        x = x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6)
        return x.repeat(heads // shape.key_heads, axis=2)

    (sequences, tokens, _), heads = problem.ba.shape, shape.value_heads
    taps, log_rate, time_bias, norm, eps = (np.asarray(x, float) for x in problem.weights)
    x, z = np.split(problem.qkvz.astype(float), [shape.channels], axis=2)
    x = np.pad(x, ((0, 0), (shape.taps - 1, 0), (0, 0)))
    x = silu(np.sum([x[:, n : n + tokens] * tap for n, tap in enumerate(taps)], axis=0))
    q, k, v = np.split(x, np.array([1, 2]) * shape.key_heads * shape.key_size, axis=2)
    q, k, v = unit(q) / shape.key_size**0.5, unit(k), v.reshape(sequences, tokens, heads, 1, -1)
    b, a = np.split(problem.ba.astype(float), 2, axis=2)
    beta, decay = 1 / (1 + np.exp(-b)), np.exp(-np.exp(log_rate) * np.logaddexp(0, a + time_bias))

    state, out = np.zeros((sequences, heads, shape.key_size, shape.value_size)), np.empty_like(v)
    for t in range(tokens):
        state *= decay[:, t, :, None, None]
        state += k[:, t].swapaxes(2, 3) * (beta[:, t, :, None, None] * (v[:, t] - k[:, t] @ state))
        out[:, t] = q[:, t] @ state
    out *= norm / np.sqrt(np.square(out).mean(axis=-1, keepdims=True) + eps)
    return out.reshape(z.shape) * silu(z)


def select(array: np.ndarray, rows: Sequence[Row]) -> np.ndarray:
    return np.concatenate([array[row.sequence, row.start : row.stop] for row in rows])


def make_metadata(rows: Sequence[Row], drafts: bool = False) -> RecurrentMetadata:
    sizes, spare = [row.stop - row.start for row in rows], ROWS - len(rows)
    writes = [row.writes.get(n + 1, 0) for row in rows for n in range(row.start, row.stop)]
    decodes, short = (count_leading(sizes, most) for most in (1, DRAFT_TOKENS))
    fields = (
        len(rows),
        decodes,
        np.cumsum([0, *sizes, *[0] * spare]),
        [row.read for row in rows] + [0] * spare,
        writes + [0] * (TOKENS - len(writes)),
        *[short - decodes] * drafts,
    )
    return RecurrentMetadata(*(jnp.asarray(np.array(field, np.int32)) for field in fields))


@cache
def jitted(rule: DeltaRule, eps: float) -> Callable[..., Any]:
    def step(qkvz: Any, ba: Any, weights: Any, batch: Any, arrays: Any) -> Any:
        out, cache = rule(qkvz, ba, weights._replace(eps=eps), RecurrentCache(batch, arrays))
        return out, cache.arrays

    return jax.jit(step, donate_argnums=4)


def run_steps(
    rule: DeltaRule, problem: Problem, steps: Sequence[Sequence[Row]], drafts: bool = False
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give all rows' outputs, and the state's arrays. Unused entries and padding hold NaN."""
    arrays = tuple(
        jnp.full((ENTRIES, *shape), np.nan, dtype) for shape, dtype in rule.shape.state.arrays
    )
    step, outputs = jitted(rule, problem.weights.eps), []
    for rows in steps:
        inputs = [select(x, rows) for x in (problem.qkvz, problem.ba)]
        count = len(inputs[0])
        padded = [np.pad(x, ((0, TOKENS - count), (0, 0)), constant_values=np.nan) for x in inputs]
        out, arrays = step(*padded, problem.weights, make_metadata(rows, drafts), arrays)
        outputs.append(np.asarray(out)[:count])
    return np.concatenate(outputs), [np.asarray(array) for array in arrays]


def error_in_tolerances(rule: DeltaRule, dtype: str, drafts: bool = False) -> float:
    """Return the worst token's RMS error over the tolerance, so up to 1 passes."""
    problem, steps = draw_problem(rule.shape), STEPS + DRAFT_STEPS * drafts
    expected = select(recurrence(rule.shape, problem), [row for rows in steps for row in rows])
    found, _ = run_steps(rule, problem, steps, drafts)
    error = np.square(found - expected).mean(axis=1).max() ** 0.5
    return float(np.nan_to_num(error / TOLERANCES[dtype], nan=np.inf))
