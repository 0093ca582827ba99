"""Guesses a sequence's next tokens on the host, and says how likely each is to be right.

At each position a few sources may offer a token: the grammar, an n-gram match, and in JSON the
model's habits and the prompt's words. Each offer is of a kind, and the one whose kind has been
right most often is taken. Every offer is later compared with the token that came, whether or not
it was verified, so learning costs the device nothing.
"""

import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

from ..scheduler.sequence import Request, Sequence
from ..tokenizer.tokenizer import Tokenizer
from .forced import Scout, Speller
from .json_text import Habits, JsonReader, Place
from .ngram import Lookup, Match, PromptIndex

logger = logging.getLogger(__name__)

HOPELESS = 0.05  # a guess ends once the chance that all of it is right falls below this
# A match is of a kind by its length, and each has a chance until the engine has learnt its own.
_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
_MATCH_PRIORS = (0.15, 0.35, 0.55, 0.75, 0.85, 0.92, 0.96)
_SURE_LENGTH = 6  # under a grammar, a shorter match is offered only if nothing else is
# By `next_word`'s kind of join: the chance that the prompt's word is next, and that syntax is.
_QUOTED_PRIORS = {
    None: (0.0, 0.85),
    "start": (0.45, 0.02),
    "not found": (0.0, 0.4),
    "same word": (0.85, 0.05),
    "name": (0.75, 0.15),
    "word after name": (0.2, 0.65),
    "word": (0.65, 0.25),
    "inner mark": (0.85, 0.1),
    "mark": (0.15, 0.75),
}
# For a row and for the engine: how many trials the prior is worth, and how many are remembered.
_ROW, _ENGINE = (6, 32), (8, 512)
_READ_TOKENS = 256  # of a backlog, the JSON reader follows only this many


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token is right, given that those before it are


# An offer is a token, its kind, and the chance of that kind before anything is learnt.
Offer = tuple[int, Hashable, float]


class _Tally:
    """How often each kind of offer has lately been right."""

    def __init__(self, weight: int, memory: int) -> None:
        self._weight, self._decay = weight, 1 - 1 / memory
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def add(self, kind: Hashable, right: bool) -> None:
        hits, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = hits * self._decay + right, trials * self._decay + 1

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + self._weight * prior) / (trials + self._weight)


class _Row:
    """What is kept for one sequence. `shared` is the engine's tally for requests like it."""

    def __init__(self, sequence: Sequence, shared: _Tally) -> None:
        self.lookup: Lookup | None = None
        self.scout: Scout | None = None
        self.speller: Speller | None = None
        self.reader: JsonReader | None = None
        self._own, self._shared = _Tally(*_ROW), shared
        self._known = len(sequence.request.prompt)
        self._last: list[tuple[int, list[Offer]]] = []  # the last guess, with each token's rivals

    def learn(self, tokens: list[int]) -> None:
        """Offers after the last guess's first wrong token were for another text."""
        for position, (guessed, offers) in enumerate(self._last[: len(tokens) - self._known]):
            came = tokens[self._known + position]
            for token, kind, _ in offers:
                self._own.add(kind, token == came)
                self._shared.add(kind, token == came)
            if came != guessed:
                break
        if self.reader:
            self.reader.follow(tokens[max(self._known, len(tokens) - _READ_TOKENS) :])
        self._known, self._last = len(tokens), []

    def guess(self, tokens: list[int], count: int) -> Guess:
        lookup, scout, reader = self.lookup, self.scout, self.reader
        guess, whole, forced = Guess([], []), 1.0, b""
        match, place = lookup and lookup.follow(tokens), reader and reader.place
        if scout and not scout.follow(tokens):
            return guess
        while len(guess.tokens) < count:
            if scout:
                forced = forced or scout.forced()
                offers = self._constrained_offers(forced, match, place, guess.tokens)
            else:
                offers = [self._copied(match, guess.tokens)] if match else []
            if not offers:
                break
            chance, token = max(
                (self._own.chance(kind, self._shared.chance(kind, prior)), token)
                for token, kind, prior in offers
            )
            guess.tokens.append(token)
            guess.chances.append(chance)
            self._last.append((token, offers))
            if (whole := whole * chance) < HOPELESS or len(guess.tokens) == count:
                break
            if scout:
                if scout.is_late or not scout.accept(token):
                    break
                forced = forced[len(scout.pieces[token]) :]
            match = lookup and lookup.advance(match, guess.tokens)
            place = reader and place and reader.advance(place, token)
        return guess

    def _copied(self, match: Match, guessed: list[int]) -> Offer:
        assert self.lookup is not None
        grade = bisect_right(_LENGTHS, match.length) - 1
        return self.lookup.next_token(match, guessed), grade, _MATCH_PRIORS[grade]

    def _constrained_offers(
        self, forced: bytes, match: Match | None, place: Place | None, guessed: list[int]
    ) -> list[Offer]:
        """The offers that the grammar permits. Each kind also says if another offer agrees."""
        scout, speller, reader = self.scout, self.speller, self.reader
        assert scout is not None and speller is not None
        offers: list[Offer] = []
        if spelled := speller.spell(forced):
            if spelled[1:]:
                return [(spelled[0], "forced", 0.95)]
            # The text's last token may be written as part of a longer one.
            offers.append((spelled[0], "last forced", 0.8))
        if reader and place:
            word, quoting = (b"", None) if forced else reader.next_word(place)
            if (spelled := speller.spell(word)) and scout.permits(spelled[0]):
                offers.append((spelled[0], ("quoted", quoting), _QUOTED_PRIORS[quoting][0]))
            if (habit := next(filter(scout.permits, reader.habits(place)), None)) is not None:
                offers.append((self._joined(habit), ("habit", quoting), _QUOTED_PRIORS[quoting][1]))
        if match and (not offers or match.length >= _SURE_LENGTH):
            token, kind, prior = self._copied(match, guessed)
            if scout.permits(token):
                offers.append((self._joined(token), kind, prior))
        tokens = [offer[0] for offer in offers]
        return [(token, (kind, tokens.count(token) > 1), prior) for token, kind, prior in offers]

    def _joined(self, token: int) -> int:
        """A space joins the text that the grammar forces after it, such as a string's quote."""
        assert self.scout is not None and self.speller is not None
        if self.scout.pieces[token] == b" " and (forced := self.scout.forced(b" ")):
            return next(iter(self.speller.spell(b" " + forced)), token)
        return token


class Guesser:
    """`lookup` is the shortest and longest n-gram to match, or None for forced text alone.

    The work of a call does not grow with the sequence's length, nor with the time since the last
    call. Only xgrammar's part is unbounded. Calls for different sequences may overlap, if at most
    one has a grammar: all that they share is counts.
    """

    def __init__(self, lookup: tuple[int, int] | None, tokenizer: Tokenizer | None) -> None:
        self._lookup, self._tokenizer = lookup, tokenizer
        self._rows: dict[Sequence, _Row] = {}
        self._prompts: WeakValueDictionary[Request, PromptIndex] = WeakValueDictionary()
        self._tallies: dict[Hashable, _Tally] = defaultdict(lambda: _Tally(*_ENGINE))
        self._speller: Speller | None = None
        self._habits: Habits = {}

    def guess(self, sequence: Sequence, count: int) -> Guess:
        """Up to `count` tokens that may follow `sequence.tokens`."""
        if self._lookup is None and sequence.request.grammar is None:
            return Guess([], [])
        if (row := self._rows.get(sequence)) is None:
            row = self._rows[sequence] = self._new_row(sequence)
        row.learn(sequence.tokens)
        if (scout := row.scout) is None:
            return row.guess(sequence.tokens, count)
        try:
            guess = row.guess(sequence.tokens, count)
            scout.rewind()
        except Exception:  # the sequence's own matcher reports a grammar's faults to its client
            logger.debug("Reading ahead in a grammar failed", exc_info=True)
            row.scout = row.reader = None
            return Guess([], [])
        if scout.is_too_slow:
            row.scout = row.reader = None
        return guess

    def forget(self, sequence: Sequence) -> None:
        """Frees what was kept for a sequence that has ended."""
        self._rows.pop(sequence, None)

    def _new_row(self, sequence: Sequence) -> _Row:
        request, grammar = sequence.request, sequence.request.grammar
        alike = request.params.temperature < 0.5, grammar and grammar.source.is_tags
        row = _Row(sequence, self._tallies[alike])
        if self._lookup is not None:
            if (prompt := self._prompts.get(request)) is None:
                prompt = self._prompts[request] = PromptIndex(request.prompt, *self._lookup)
            row.lookup = Lookup(prompt, request.max_tokens)
        if grammar is not None and self._tokenizer is not None:
            pieces = grammar.vocabulary.pieces
            row.speller = self._speller = self._speller or Speller(self._tokenizer, pieces)
            row.scout = Scout(grammar, row.speller, len(request.prompt))
            if self._lookup is not None:
                row.reader = JsonReader(request.prompt, pieces, self._habits)
        return row
