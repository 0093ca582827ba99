"""Two-level Gumbel-max sampling: draw a vocabulary block by its total mass, then a token in it.

This needs a few hundred noise values a row instead of one for each token. Unlike inverse-CDF
sampling, it almost never picks another token when the logits differ by rounding, as they do between
batch shapes.
"""

import jax
import jax.numpy as jnp

from ..bitmask import BLOCK
from ..shapes import Array, Float, Int, UInt
from .blocks import pick, split


def draw(
    scores: Float[Array, "rows vocab"], key: UInt[Array, "rows 2"], position: Int[Array, "rows"]
) -> Int[Array, "rows"]:
    """Draw one token a row with probability proportional to exp(scores).

    Each row's maximum score must be 0. The noise depends only on the row's key and position.
    """
    blocks = split(scores)

    def row_noise(key: Array, position: Array) -> Array:
        # JAX's defaults are passed explicitly, so that no global setting changes a seed's tokens.
        generator = jax.random.wrap_key_data(key, impl="threefry2x32")
        shape = (BLOCK + blocks.shape[1],)
        with jax.threefry_partitionable(True):
            generator = jax.random.fold_in(generator, position)
            return jax.random.gumbel(generator, shape, jnp.float32, mode="low")

    noise = jax.vmap(row_noise)(key, position)
    block = (jnp.log(jnp.exp(blocks).sum(axis=-1)) + noise[:, BLOCK:]).argmax(axis=-1)
    return block * BLOCK + (pick(blocks, block) + noise[:, :BLOCK]).argmax(axis=-1)
