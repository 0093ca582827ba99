"""Finds where a sequence's last tokens came before, in its own prompt or output."""

from typing import NamedTuple

import numpy as np

MOST_LENGTHS = 8  # only the shortest lengths are indexed, and a match is extended by comparing
PIECE = 4096  # tokens that one call may index
PROMPT_BITS, OUTPUT_BITS = 20, 16  # a table has at most 2 ** bits slots, of four bytes each
_LONGEST_GAP = 64  # a match is not followed through this many new tokens
_LONGEST_MATCH = 64  # longer matches are no better, and comparing them takes time
_FEW = 4  # below this many tokens, Python is quicker than NumPy
_MULTIPLIER, _WORD = 0x9E3779B1, 2**32 - 1


class Match(NamedTuple):
    position: int  # of the token that followed the earlier occurrence
    length: int  # the tokens before that position that equal the sequence's last ones


class NgramIndex:
    """A hash table from an n-gram to the latest position that follows it, as in LZ77 compressors.

    Its size is fixed. Of the n-grams that share a slot it keeps the latest, so an n-gram may be
    lost, and a position that it gives must be checked. An empty slot holds 0.
    """

    def __init__(self, lengths: range, start: int, capacity: int, most_bits: int) -> None:
        self._lengths = lengths
        bits = min((32 * capacity * len(lengths)).bit_length(), most_bits)
        self._table, self._shift = np.zeros(2**bits, np.int32), 32 - bits
        self._slots = self._table.data  # a memoryview is quicker for single items
        self._end = max(start, lengths.start)
        self._pending: list[range] = []  # positions not yet indexed, oldest first

    def update(self, tokens: list[int]) -> None:
        """Indexes the newest piece of what is not indexed yet."""
        if len(tokens) > self._end:
            self._pending.append(range(self._end, len(tokens)))
            self._end = len(tokens)
        room = PIECE
        while self._pending and room:
            positions = self._pending.pop()
            if older := positions[:-room]:
                self._pending.append(older)
            self._insert(tokens, positions[len(older) :])
            room -= len(positions) - len(older)

    def find(self, key: int) -> int:
        return self._slots[key >> self._shift]

    def _insert(self, tokens: list[int], positions: range) -> None:
        longest, slots = self._lengths[-1], self._slots
        if len(positions) < _FEW:
            for at in positions:
                for key in _keys(tokens[max(at - longest, 0) : at], self._lengths):
                    if slots[slot := key >> self._shift] < at:
                        slots[slot] = at
            return
        # The padding makes n-grams that start before the text. Checking a match rejects them.
        first = positions.start - longest
        window = np.array([0] * -first + tokens[max(first, 0) : positions.stop], np.uint32)
        places = np.arange(positions.start, positions.stop, dtype=np.int32)
        keys = np.zeros(len(positions), np.uint32)
        for length in range(1, longest + 1):
            keys = (keys + window[longest - length : -length] + 1) * np.uint32(_MULTIPLIER)
            keys ^= keys >> 15
            if length in self._lengths:
                np.maximum.at(self._table, keys >> self._shift, places)


def _keys(ending: list[int], lengths: range) -> list[int]:
    """The hashes of the n-grams that end `ending`, shortest first."""
    keys, key = [], 0
    for token in ending[: -lengths.stop : -1]:
        key = (key + token + 1) * _MULTIPLIER & _WORD
        key ^= key >> 15
        keys.append(key)
    return keys[lengths.start - 1 :]


class PromptIndex:
    """The index of a prompt, which a request's choices share."""

    def __init__(self, prompt: list[int], shortest: int, longest: int) -> None:
        self.prompt, self.longest = prompt, min(longest, max(shortest, _LONGEST_MATCH))
        self.lengths = range(shortest, longest + 1)[:MOST_LENGTHS]
        self.index = NgramIndex(self.lengths, 0, len(prompt), PROMPT_BITS)


class Lookup:
    """One sequence's matches. The longest wins, and then the latest.

    A match is followed for as long as it holds, unless a longer one appears. So a copy keeps to
    its source through a phrase that the text has twice.
    """

    def __init__(self, shared: PromptIndex, max_tokens: int) -> None:
        self._shared = shared
        self._output = NgramIndex(shared.lengths, len(shared.prompt), max_tokens, OUTPUT_BITS)
        self._tokens, self._followed = shared.prompt, len(shared.prompt)
        self._match: Match | None = None

    def follow(self, tokens: list[int]) -> Match | None:
        """Catches up with the sequence, whose tokens only ever grow, and returns its match."""
        shared, match = self._shared, self._match
        shared.index.update(shared.prompt)
        self._output.update(tokens)
        if match is not None:
            new = tokens[self._followed : self._followed + _LONGEST_GAP]
            end = match.position + len(new)
            holds = len(new) < _LONGEST_GAP and tokens[match.position : end] == new
            match = Match(end, match.length + len(new)) if holds else None
        self._tokens, self._followed = tokens, len(tokens)
        self._match = self._improve(match, [])
        return self._match

    def next_token(self, match: Match, guessed: list[int]) -> int:
        """A match may run on from the sequence into the tokens `guessed` after it."""
        beyond = match.position - self._followed
        return self._tokens[match.position] if beyond < 0 else guessed[beyond]

    def advance(self, match: Match | None, guessed: list[int]) -> Match | None:
        """The match after `guessed`, given the one before its last token."""
        if match is not None and self.next_token(match, guessed) == guessed[-1]:
            return self._improve(Match(match.position + 1, match.length + 1), guessed)
        return self._improve(None, guessed)

    def _improve(self, best: Match | None, guessed: list[int]) -> Match | None:
        shared, tokens = self._shared, self._tokens
        if best is not None and best.length >= shared.longest:
            return best
        ending = tokens[-shared.longest :] + guessed
        length = shared.lengths.start - 1 if best is None else best.length
        keys = _keys(ending, shared.lengths)
        for indexed in range(len(keys) + shared.lengths.start - 1, 0, -1):
            if indexed <= length:
                break
            key = keys[indexed - shared.lengths.start]
            for position in self._output.find(key), shared.index.find(key):
                same, most = 0, min(position, shared.longest)
                while same < most and tokens[position - 1 - same] == ending[-1 - same]:
                    same += 1
                if same > length:
                    best, length = Match(position, same), same
        return best
