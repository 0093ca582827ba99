"""Token sets as packed int32 words, in xgrammar's layout: token t is bit t % 32 of word t // 32."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from .ops.blocks import padded_size
from .shapes import Array, Bool, Int

ALL_ONES = -1


def grammar_word_count(vocab_size: int) -> int:
    """Of a grammar's mask as it comes. The sampler pads it to `word_count`."""
    return -(-vocab_size // 32)


def word_count(vocab_size: int) -> int:
    return padded_size(vocab_size) // 32


def pack(ids: Collection[int], vocab_size: int) -> Int[np.ndarray, "words"]:
    bits = np.zeros(padded_size(vocab_size), np.bool_)
    if isinstance(ids, range):
        bits[ids.start : ids.stop] = True
    else:
        bits[np.fromiter(ids, np.int64, len(ids))] = True
    return np.packbits(bits, bitorder="little").view("<i4")


def unpack(words: Int[Array, "rows words"]) -> Bool[Array, "rows vocab"]:
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.int32)) & 1
    return bits.reshape(words.shape[0], -1) != 0
