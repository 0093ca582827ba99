"""The native kernels as JAX functions. All activations are float32.

`num_valid` counts the leading rows that are not padding. Padding rows cost nothing, and their
outputs are uninitialised. A row's result never depends on other rows or on the number of threads.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from ....sampling.ops.logprobs import TokenLogprobs
from ....sampling.ops.sampler import SamplerKernels
from ....sampling.params import MAX_TOP_LOGPROBS
from ....sampling.rows import Rows
from ....sampling.shapes import Array, Bool, Float, Int
from .build import ffi_target

LANES = 16
ACTIVATIONS = None, "silu", "gelu", "gelu_tanh"  # in the order of rowwise.h's `Activation`
# How many consecutive inputs of one output are contiguous in a panel: `kDepth` in formats.h.
DEPTHS = {"float32": 1, "float16": 1, "bfloat16": 2, "int8": 4}


class Matrix(NamedTuple):
    """Weights in the layout of formats.h, from `pack`. A panel is 16 outputs.

    An int8 panel's last two lines hold its scales and its row sums. They are not separate arrays,
    since every argument of a compiled program adds dispatch time to each step.
    """

    weight: Float[Array, "*experts panels lines 16 depth"]
    bias: Float[Array, "*experts columns"] | None


class NormWeights(NamedTuple):
    """The weights of LayerNorm if there is a bias, or else of RMSNorm. No weight means no norm."""

    weight: Float[Array, "size"] | None = None
    bias: Float[Array, "size"] | None = None
    eps: float = 0.0


def _call(
    kernel: str, results: Any, *arrays: Any, options: Sequence[float] = (0,), aliases: Any = None
) -> Any:
    """Call a kernel. The arrays and the options must be in the order of bindings.cc."""
    call = jax.ffi.ffi_call(ffi_target(kernel), results, input_output_aliases=aliases)
    given = (np.zeros(0, np.float32) if x is None else x for x in arrays)
    return call(*given, options=np.array(options, np.float64))


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _ints(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def pad_axis(x: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths)


def pack(
    weight: Float[Array, "*experts outputs inputs"],
    scale: Float[Array, "*experts outputs"] | None = None,
    bias: Float[Array, "*experts outputs"] | None = None,
    *,
    gated: bool = False,
) -> Matrix:
    """Repack weights into panels. If `gated`, the outputs are the gate and then the up half."""
    axis, depth = weight.ndim - 2, DEPTHS[weight.dtype.name]

    def pad_to_four_panels(x: Array) -> Array:
        before, after, parts = x.shape[:axis], x.shape[axis + 1 :], 2 if gated else 1
        padded = pad_axis(x.reshape(*before, parts, -1, *after), axis + 1, 4 * LANES // parts)
        return padded.reshape(*before, -1, *after)

    rows = pad_axis(weight, -1, LANES * depth)
    if scale is not None:
        footer = scale, weight.sum(axis=-1, dtype=jnp.int32)
        rows = jnp.concatenate([rows, *(lax.bitcast_convert_type(x, jnp.int8) for x in footer)], -1)
    shape = *weight.shape[:axis], -1, LANES, rows.shape[-1] // depth, depth
    panels = pad_to_four_panels(rows).reshape(shape).swapaxes(-3, -2)
    return Matrix(panels, None if bias is None else pad_to_four_panels(bias))


def lookup(matrix: Matrix, ids: Int[Array, "tokens"], inputs: int) -> Float[Array, "tokens inputs"]:
    """Look up embeddings: rows of the matrix as it was before `pack`, dequantized."""
    lines = matrix.weight[ids // LANES, :, ids % LANES]
    rows = lines.reshape(len(ids), -1)[:, :inputs].astype(jnp.float32)
    if lines.dtype != jnp.int8:
        return rows
    # A kernel applies the scales: XLA may or may not fuse the multiply with a later add, and the
    # two round differently.
    scales = lax.bitcast_convert_type(lines[:, -2:-1], jnp.float32)
    return mix(rows[:, None], scales, jnp.int32(len(ids)))


def linear(
    x: Float[Array, "rows *choices inputs"],
    num_valid: Array,
    matrix: Matrix,
    outputs: int,
    *,
    norm: NormWeights | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    experts: Int[Array, "rows choices"] | None = None,
    input_bits: int = 32,
) -> Float[Array, "rows *choices outputs"]:
    """`residual + activation(norm(x) @ matrix.T * scale + bias)`.

    With `experts`, each row is multiplied by the matrix of each expert chosen for it. With int8
    weights, each row is first quantized to `input_bits`: 8, 16, or 32 to stay in float32.
    """
    rows, norm = x.shape[:1] if experts is None else experts.shape, norm or NormWeights()
    lines, _, depth = matrix.weight.shape[-3:]
    scratch = _floats(math.prod(rows), lines * depth)
    y, _ = _call(
        "linear",
        (_floats(*rows, outputs), scratch),
        *(x, num_valid, experts, norm.weight, norm.bias, *matrix, residual),
        options=(norm.eps, ACTIVATIONS.index(activation), gated, input_bits),
    )
    return y


def normalise(x: Float[Array, "rows size"], num_valid: Array, norm: NormWeights) -> Array:
    return _call(
        "norm", _floats(*x.shape), x, num_valid, norm.weight, norm.bias, options=[norm.eps]
    )


def split_heads(
    qkv: Float[Array, "tokens all_heads*size"],
    num_valid: Array,
    heads: tuple[int, int],
    norms: tuple[NormWeights, NormWeights],
    cos_sin: tuple[Array, Array] | None,
    query_scale: float,
) -> tuple[Array, Array, Array]:
    """Split the fused QKV projection into queries, keys and values of [tokens, heads, size].

    `heads` and `norms` are (query, key) pairs. Queries and keys go through their RMSNorm and RoPE,
    and then the queries are scaled.
    """
    counts = *heads, heads[1]
    return _call(
        "split_heads",
        tuple(_floats(len(qkv), count, qkv.shape[1] // sum(counts)) for count in counts),
        *(qkv, num_valid, norms[0].weight, norms[1].weight, *(cos_sin or (None, None))),
        options=(norms[0].eps, query_scale),
    )


def route(
    logits: Float[Array, "rows experts"], num_valid: Array, choices: int, renormalize: bool
) -> tuple[Float[Array, "rows choices"], Int[Array, "rows choices"]]:
    """Return the routing weights and the ids of each row's top `choices` experts."""
    results = _floats(len(logits), choices), _ints(len(logits), choices)
    return _call("route", results, logits, num_valid, options=[renormalize])


def mix(
    outputs: Float[Array, "rows choices size"],
    topk_weights: Float[Array, "rows choices"],
    num_valid: Array,
) -> Float[Array, "rows size"]:
    """Sum each row's expert outputs, weighted by its routing weights."""
    return _call("mix", _floats(len(outputs), outputs.shape[2]), outputs, topk_weights, num_valid)


def attend(
    qkv: tuple[Array, Array, Array],
    cache: Array,
    batch: Any,
    window: int | None,
    logit_softcap: float | None,
) -> tuple[Float[Array, "tokens heads size"], Array]:
    """Implements `AttentionBackend.attend`. The cache is written in place."""
    return _call(
        "attend",
        (_floats(*qkv[0].shape), ShapeDtypeStruct(cache.shape, cache.dtype)),
        *(*qkv, cache, batch.positions, batch.write_pages),
        *(batch.row_count, batch.query_starts, batch.slots, batch.page_table),
        aliases={3: 1},
        options=(window or 0, logit_softcap or 0),
    )


def _penalise_and_mask(
    raw: Array, counts: Array, slots: Array, rows: Rows, permitted: Array
) -> Array:
    penalties = rows.repetition_penalty, rows.frequency_penalty, rows.presence_penalty
    arrays = raw, counts, slots, rows.prompt_mask, *penalties, permitted
    return _call("penalise_and_mask", _floats(*raw.shape), *arrays)


def _best(logits: Array, raw: Array) -> tuple[Array, Array, Array]:
    rows = len(logits)
    return _call("best", (_floats(rows), _ints(rows), ShapeDtypeStruct((rows,), bool)), logits, raw)


def _filter_and_draw(
    logits: Array, peak: Array, random: Bool[Array, "rows"], rows: Rows
) -> tuple[Array, Array]:
    return _call(
        "filter_and_draw",
        (_ints(len(logits)), _floats(len(logits))),
        *(logits, peak, random, rows.temperature, rows.top_k, rows.top_p, rows.min_p),
        *(rows.key, rows.position),
    )


def _score(logits: Array, tokens: Array) -> TokenLogprobs:
    top = len(logits), MAX_TOP_LOGPROBS
    return TokenLogprobs(
        *_call("score", (_floats(top[0]), _ints(*top), _floats(*top)), logits, tokens)
    )


SAMPLER_KERNELS = SamplerKernels(_penalise_and_mask, _best, _filter_and_draw, _score)
