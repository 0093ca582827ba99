"""The random draw: a block by its total, then a token within it, each by Gumbel-max.

That needs noise for a few hundred values and not for the vocabulary. Unlike inverting the CDF, it
hardly ever changes its token when logits differ by rounding, as they do between batch shapes.
"""

import jax
import jax.numpy as jnp

from ..shapes import Array, Float, Int, UInt
from .blocks import BLOCK, pick, split


def draw(
    scores: Float[Array, "rows vocab"], key: UInt[Array, "rows 2"], position: Int[Array, "rows"]
) -> Int[Array, "rows"]:
    """Draw in proportion to exp(scores), whose maximum is 0. Key and position set the noise."""
    blocks = split(scores)

    def row_noise(key: Array, position: Array) -> Array:
        # JAX's defaults are spelt out, so that no process-wide setting can change a seed's tokens.
        generator = jax.random.wrap_key_data(key, impl="threefry2x32")
        shape = (BLOCK + blocks.shape[1],)
        with jax.threefry_partitionable(True):
            generator = jax.random.fold_in(generator, position)
            return jax.random.gumbel(generator, shape, jnp.float32, mode="low")

    noise = jax.vmap(row_noise)(key, position)
    block = (jnp.log(jnp.exp(blocks).sum(axis=-1)) + noise[:, BLOCK:]).argmax(axis=-1)
    return block * BLOCK + (pick(blocks, block) + noise[:, :BLOCK]).argmax(axis=-1)
