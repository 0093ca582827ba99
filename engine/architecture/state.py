"""What a layer keeps between steps. Each layer declares it, and the cache manager provides it.

Head counts and shapes are those on one device.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class PagedState:
    """A key and a value for each token, in pages, and how they are attended to."""

    heads: int  # of queries
    kv_heads: int
    head_size: int
    window: int | None = None  # the sliding window, which counts the token's own position
    logit_softcap: float | None = None
    sinks: bool = False  # each head has a logit that joins the softmax, and adds no value
    latent_size: int | None = None  # no value is stored: it is this many leading columns of the key
    shared_from: int | None = None  # the earlier layer whose pages it reads; it writes none

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


class StateArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class RecurrentState:
    """Arrays of a fixed size that stand for all of a sequence's tokens. They cannot be rewound.

    Each array is stored with a leading axis of entries. A running sequence holds one entry, and the
    prefix cache keeps others as snapshots.
    """

    arrays: tuple[StateArray, ...]


LayerState = PagedState | RecurrentState
