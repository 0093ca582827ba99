"""Rotary position embeddings (RoPE), in the NeoX style that pairs the two halves of a head."""

import jax.numpy as jnp
import numpy as np

from ...sampling.shapes import Array, Float, Int
from ..architecture import RotaryConfig

CosSin = tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]


def rotary_cos_sin(
    positions: Int[Array, "tokens"], rotary: RotaryConfig, long: Int[Array, "tokens"] | None = None
) -> CosSin:
    """`long` marks the tokens of sequences that are beyond LongRoPE's switch."""
    frequencies = np.array(rotary.frequencies, np.float32)
    if long is not None:
        stretched = np.array(rotary.long_frequencies, np.float32)
        frequencies = jnp.where(long[:, None, None], stretched, frequencies)
    angles = positions[:, None, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles) * rotary.scale, jnp.sin(angles) * rotary.scale


def apply_rotary(x: Float[Array, "tokens heads size"], cos_sin: CosSin) -> Array:
    """Rotate the leading columns of each head, two for each frequency, and keep the others."""
    cos, sin = cos_sin
    half = cos.shape[-1]
    first, second, kept = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, kept], axis=-1)


def deinterleave(heads: int, head_size: int, rotary: RotaryConfig, start: int = 0) -> np.ndarray:
    """Return a `Stored.order` for a projection whose rotary pairs are neighbouring columns.

    It moves each pair's members to the two halves of the rotated part, which begins at column
    `start` of each head. Queries and keys that are reordered alike keep their dot products.
    """
    order = np.arange(heads * head_size).reshape(heads, head_size)
    rotated = order[:, start : start + 2 * len(rotary.frequencies)]
    rotated[:] = np.concatenate([rotated[:, 0::2], rotated[:, 1::2]], axis=1)
    return order.reshape(-1)
