"""Operations over the vocabulary in blocks of 128 tokens, which find the best without a sort."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ..bitmask import BLOCK, padded_size
from ..shapes import Array, Bool, Float, Int


def pad_vocab(logits: Float[Array, "rows tokens"]) -> Float[Array, "rows vocab"]:
    """Float32 logits, filled to whole blocks with tokens that can never be drawn."""
    extra = padded_size(logits.shape[1]) - logits.shape[1]
    return jnp.pad(logits.astype(jnp.float32), ((0, 0), (0, extra)), constant_values=-jnp.inf)


def split(
    values: Float[Array, "rows vocab"], size: int = BLOCK
) -> Float[Array, "rows blocks size"]:
    return values.reshape(values.shape[0], -1, size)


def pick(values: Array, index: Int[Array, "rows ..."]) -> Array:
    """`values[row, index[row]]` for every row."""
    rows = jnp.arange(index.shape[0]).reshape(-1, *[1] * (index.ndim - 1))
    return values[rows, index]


def best(values: Float[Array, "rows vocab"]) -> tuple[Float[Array, "rows"], Int[Array, "rows"]]:
    """Each row's maximum and its index, the lowest on a tie."""
    blocks = split(values)
    maxima = blocks.max(axis=-1)
    block = maxima.argmax(axis=-1)
    return maxima.max(axis=-1), block * BLOCK + pick(blocks, block).argmax(axis=-1)


Top = tuple[Float[Array, "rows k"], Int[Array, "rows k"]]


def largest(values: Float[Array, "rows vocab"], k: int) -> Top:
    """Exactly `lax.top_k`: the k largest values lie in the k blocks with the largest maxima."""
    return lax.platform_dependent(
        values,
        tpu=lambda values: _narrow_down(values, k, (BLOCK,), _top_k_on_tpu),
        default=lambda values: _narrow_down(values, k, (BLOCK, 8), lax.top_k),
    )


def _narrow_down(
    values: Array, k: int, sizes: tuple[int, ...], top_k: Callable[[Array, int], Top]
) -> Top:
    if not sizes:
        top, index = top_k(values, k)
        return top, index
    size, finer = sizes[0], sizes[1:]
    if values.shape[1] <= k * size:
        return _narrow_down(values, k, finer, top_k)
    blocks = split(values, size)
    chosen = top_k(blocks.max(axis=-1), k)[1]
    top, index = _narrow_down(pick(blocks, chosen).reshape(-1, k * size), k, finer, top_k)
    return top, pick(chosen, index // size) * size + index % size


def _top_k_on_tpu(values: Array, k: int) -> Top:
    """The TPU compiler sorts for `top_k`, unless the rows are wide and both results are used."""
    extra = max(0, k * BLOCK - values.shape[1])  # real tokens win ties with padding
    values = jnp.pad(values, ((0, 0), (0, extra)), constant_values=-jnp.inf)
    return lax.optimization_barrier(lax.top_k(values, k))


def unpack_mask(words: Int[Array, "rows words"]) -> Bool[Array, "rows vocab"]:
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.int32)) & 1
    return bits.reshape(words.shape[0], -1) != 0
