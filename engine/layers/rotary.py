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
    cos, sin = cos_sin
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
