"""What a step computes, row by row."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .sequence import Sequence


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes. A decode is one token, and its drafts."""

    sequence: Sequence
    start: int  # the position of its first token, if all drafts in flight are accepted
    size: int
    samples: bool  # it reaches the end of the known tokens, so the next one is sampled


class Chunks:
    """A step's chunks, as an array for each field."""

    def __init__(self, sequences: list[Sequence], fields: np.ndarray) -> None:
        self.sequences, self._fields = sequences, fields  # [5, rows]
        # `known` counts the tokens of each sequence that the host has.
        self.slots, self.starts, self.sizes, self.samples, self.known = fields

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Chunks":
        if isinstance(chunks, Chunks):
            return chunks
        chunks = list(chunks)
        rows = [(each.sequence.slot, *each[1:], len(each.sequence.tokens)) for each in chunks]
        fields = np.array(rows, np.int64)
        return cls([each.sequence for each in chunks], fields.reshape(-1, 5).T)

    @classmethod
    def of_decodes(
        cls, sequences: list[Sequence], slots: np.ndarray, starts: np.ndarray, known: np.ndarray
    ) -> "Chunks":
        fields = np.ones((5, len(slots)), np.int64)
        fields[0], fields[1], fields[4] = slots, starts, known
        return cls(sequences, fields)

    def __add__(self, other: "Chunks") -> "Chunks":
        return Chunks(self.sequences + other.sequences, np.hstack([self._fields, other._fields]))

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, row: int) -> Chunk:
        return Chunk(self.sequences[row], *self._fields[1:4, row].tolist())

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, self.sequences, *self._fields[1:4].tolist())

    def shortest_first(self) -> "Chunks":
        order = np.argsort(self.sizes, kind="stable")
        return Chunks([self.sequences[row] for row in order.tolist()], self._fields[:, order])
