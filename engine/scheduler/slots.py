"""The running sequences' bookkeeping, in one array, so that a step reads and writes it at once."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .sequence import Sequence

STOP_IDS = 8  # a row holds this many; a sequence with more has every token examined
NO_TOKEN = -1
ALWAYS = 2**62


class Column:
    """A number that lies in its sequence's row. The row is the table's while the sequence runs."""

    count = 0

    def __init__(self) -> None:
        self.index, Column.count = Column.count, Column.count + 1

    def __get__(self, record: "Record", _: type) -> Any:
        """A number for a sequence, and an array for a table."""
        return record.row[self.index]

    def __set__(self, record: "Record", value: Any) -> None:
        record.row[self.index] = value


class Record:
    """The columns. A sequence has a number in each, and a `Rows` has an array."""

    __slots__ = ("row",)
    row: Any

    max_length = Column()  # of the prompt and the output; 0 in a free slot
    # Tokens whose keys and values have been dispatched, if all drafts in flight are accepted.
    num_computed_tokens = Column()
    # The most tokens that a step which is still on the device may add: one, and its drafts.
    in_flight = Column()
    decoding = Column()  # it has been sampled since its admission, so it lacks one token's keys
    guided = Column()
    mask_was_late = Column()  # its last hidden state is kept on the device, to sample from
    examined_until = Column()  # up to this length, any token may end it or need more than its text
    logprob_bytes = Column()  # of each token's packed logprobs; 0 if it wants none
    last_token_ns = Column()


WIDTH = Column.count + STOP_IDS


class Rows(Record):
    def __init__(self, array: np.ndarray) -> None:
        self.row = array.T  # [WIDTH, rows]

    @property
    def stop_ids(self) -> np.ndarray:
        """[STOP_IDS, rows]: the tokens that may end each sequence."""
        return self.row[Column.count :]


class SlotTable(Rows):
    def __init__(self, slots: int) -> None:
        self._array = np.zeros((slots, WIDTH), np.int64)
        super().__init__(self._array)
        self.sequences = np.full(slots, None, object)
        self.free = list(reversed(range(slots)))
        self._left_in_flight: list[Sequence] = []

    def take(self, sequence: "Sequence") -> None:
        slot = sequence.slot = self.free.pop()
        self._array[slot], self.sequences[slot] = sequence.row, sequence
        sequence.row = self._array[slot].data  # a memoryview gives plain integers

    def give_back(self, sequence: "Sequence") -> None:
        slot, sequence.slot, sequence.row = sequence.slot, None, list(sequence.row)
        assert slot is not None
        sequence.decoding = sequence.mask_was_late = False
        self._array[slot], self.sequences[slot] = 0, None
        self.free.append(slot)
        if sequence.in_flight:
            self._left_in_flight.append(sequence)

    def copy_of(self, slots: np.ndarray) -> Rows:
        return Rows(self._array[slots])

    def dispatch(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Notes that these slots are being sampled, for at most so many tokens each."""
        self.in_flight[slots], self.decoding[slots] = tokens, True

    def land(self, now_ns: int) -> None:
        """Notes that the step in flight has been read, for the sequences that have left too."""
        self.last_token_ns[self.in_flight > 0] = now_ns
        self.in_flight[:] = 0
        for sequence in self._left_in_flight:
            sequence.in_flight, sequence.last_token_ns = 0, now_ns
        self._left_in_flight.clear()
