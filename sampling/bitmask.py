"""Token sets as packed int32 words, in xgrammar's layout: token t is bit t % 32 of word t // 32."""

from collections.abc import Collection

import numpy as np

from .shapes import Int

ALL_ONES = -1
BLOCK = 128  # the sampler pads the vocabulary to whole blocks of this many tokens


def padded_size(vocab_size: int) -> int:
    return -(-vocab_size // BLOCK) * BLOCK


def grammar_word_count(vocab_size: int) -> int:
    """The words in a mask from xgrammar. The sampler pads it to `word_count`."""
    return -(-vocab_size // 32)


def matcher_word_count(vocab_size: int) -> int:
    """The words that an xgrammar matcher fills. It has a stop token after the real ones."""
    return grammar_word_count(vocab_size + 1)


def word_count(vocab_size: int) -> int:
    return padded_size(vocab_size) // 32


def pack(ids: Collection[int], vocab_size: int) -> Int[np.ndarray, "words"]:
    bits = np.zeros(padded_size(vocab_size), np.bool_)
    if isinstance(ids, range):
        bits[ids.start : ids.stop] = True
    else:
        bits[np.fromiter(ids, np.int64, len(ids))] = True
    return np.packbits(bits, bitorder="little").view("<i4")
