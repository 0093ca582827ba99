"""A LoRA adapter, as the host holds it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..sampling.shapes import Float

NO_ADAPTER = -1  # the adapter slot of a token that has none
_next_id = itertools.count(1).__next__


class Factors(NamedTuple):
    """They add `b @ a` to one matrix. The adapter's scale is part of `b`."""

    a: Float[np.ndarray, "*experts rank inputs"]
    b: Float[np.ndarray, "*experts outputs rank"]


@dataclass(frozen=True, eq=False)
class Adapter:
    # By layer, which is None for the embeddings and the head, and then by module.
    factors: Mapping[int | None, Mapping[str, Factors]]
    id: int = field(default_factory=_next_id)  # no two loads share one, whatever their names
