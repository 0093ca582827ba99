"""Guesses for given replies, with real tokenizers and real grammars."""

import json
import random
import statistics
from itertools import count

import pytest

from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.scheduler.sequence import Request, Sequence
from tokenloom.engine.speculation import forced
from tokenloom.engine.speculation.guesser import Guess, Guesser
from tokenloom.engine.tokenizer.tokenizer import Tokenizer
from tokenloom.sampling import SamplingParams
from tokenloom.sampling.grammar.compiler import Grammar, GrammarVocabulary
from tokenloom.sampling.grammar.worker import Compiler, to_source
from tokenloom.sampling.params import resolve
from tokenloom.sampling.rows import PreparedParams, Vocabulary

LOOKUP = (1, 4)
STRING = {"type": "string"}


def schema_of(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


def sequence_of(prompt, grammar=None, constraint=None):
    params = resolve(SamplingParams(structured_outputs=constraint))
    size = len(grammar.vocabulary.pieces) if grammar else 1000
    prepared = PreparedParams(params, Vocabulary(size, size, frozenset([0])))
    message = EngineRequest(prompt=prompt, prepared=prepared, max_tokens=1000)
    sequence = Sequence(Request(message, grammar), 0)
    sequence.tokens = list(prompt)
    return sequence


class Language:
    def __init__(self, folder):
        self.tokenizer = tokenizer = Tokenizer.load(folder, None)
        special = tokenizer.special_ids
        self.pieces = [b"" if t in special else tokenizer.piece(t) for t in range(tokenizer.size)]
        self._compiler, self._vocabulary = Compiler(self.pieces), GrammarVocabulary.of(self.pieces)

    def encode(self, text):
        """As in the middle of a text, where no tokenizer adds a space."""
        return self.tokenizer.encode("\0" + text)[len(self.tokenizer.encode("\0")) :]

    def text(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode()

    def sequence(self, prompt, written="", **constraint):
        (item,) = SamplingParams(structured_outputs=constraint).structured_outputs.items()
        source = to_source(*item)
        grammar = Grammar(source, self._compiler.compile(source), self._vocabulary, None)
        sequence = sequence_of(self.encode(prompt), grammar, constraint)
        sequence.tokens += self.encode(written)
        return sequence


@pytest.fixture(scope="module", params=["byte_model", "piece_model"])
def language(request):
    return Language(request.getfixturevalue(request.param))


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(forced, "thread_time", lambda: 0.0)


def replay(guesser, sequence, reply, most=8):
    """Writes `reply` as the engine would. Returns each judged token's chance, and its verdict."""
    judged = []
    while reply:
        guess, accepted = guesser.guess(sequence, most), 0
        assert len(guess.tokens) == len(guess.chances) <= most
        for token, chance, came in zip(*guess, reply, strict=False):
            judged.append((chance, token == came))
            if token != came:
                break
            accepted += 1
        sequence.tokens += reply[: accepted + 1]
        reply = reply[accepted + 1 :]
    return judged


def test_a_repetition_is_guessed_past_the_end_of_the_sequence():
    sequence = sequence_of([9, *[1, 2, 3] * 3])
    assert Guesser(LOOKUP, None).guess(sequence, 8).tokens == [1, 2, 3, 1, 2, 3, 1, 2]
    assert Guesser(None, None).guess(sequence, 8) == Guess([], [])


@pytest.mark.parametrize("edited", [0.02, 0.3, 1])
def test_chances_are_as_high_as_guesses_are_right(edited):
    rng, guesser, judged = random.Random(0), Guesser(LOOKUP, None), []
    for _ in range(8):
        prompt = rng.choices(range(300), k=200)
        reply = [rng.randrange(300) if rng.random() < edited else token for token in prompt]
        judged += replay(guesser, sequence := sequence_of(prompt), reply)
        guesser.forget(sequence)
    chance, right = map(statistics.mean, zip(*judged, strict=True))
    assert chance == pytest.approx(right, abs=0.04)
    assert right > 0.9 if edited < 0.1 else right < 0.7


def test_a_row_that_stops_copying_loses_its_chances_alone():
    guesser, phrase = Guesser(LOOKUP, None), [1, 2, 3, 4]
    erratic = sequence_of([*phrase, 5])
    for token in range(10, 30):
        erratic.tokens += [token + 100, *phrase]
        guesser.guess(erratic, 1)
        erratic.tokens.append(token)
    erratic.tokens += phrase
    (low,) = guesser.guess(erratic, 1).chances
    (usual,) = guesser.guess(sequence_of([*phrase, 5, *phrase]), 1).chances
    assert low < 0.1 < usual


@pytest.mark.parametrize(
    ("constraint", "written", "expected"),
    [
        ({"regex": r"the quick brown fox \d+"}, "", "the quick brown fox "),
        ({"regex": "the dog( sleeps)?"}, "the", " dog"),
        ({"choice": ["seven 語 dogs", "seven 語 foxes"]}, "", "seven 語 "),
        ({"json": schema_of(quick_fox=STRING)}, '{"', 'quick_fox":'),
        ({"json": schema_of(name=STRING)}, '{"name": "a', ""),
        (
            {"json": schema_of(a=STRING | {"maxLength": 2}, dog=STRING)},
            r'{"a": "\n\n',
            '",',
        ),
        (
            {
                "structural_tag": {
                    "structures": [{"begin": "[call dog]", "schema": schema_of(), "end": "[end]"}],
                    "triggers": ["[call"],
                }
            },
            "hello [call",
            " dog]{}[end]",
        ),
    ],
)
def test_forced_text_is_guessed_in_the_tokenizers_tokens(language, constraint, written, expected):
    sequence = language.sequence("hello", written, **constraint)
    guesser = Guesser(None, language.tokenizer)
    for _ in range(2):  # a guess leaves the scout where it was
        assert guesser.guess(sequence, 30).tokens == language.encode(expected)


def test_text_that_is_forced_for_ever_is_read_only_as_far_as_needed(language):
    sequence = language.sequence("hello", grammar='root ::= "#" root')
    assert language.text(Guesser(None, language.tokenizer).guess(sequence, 5).tokens) == "#####"


def test_a_copy_ends_where_the_grammar_refuses_it(language):
    sequence = language.sequence("#1234567%890", "#123", regex=r"#\d+")
    assert language.text(Guesser(LOOKUP, language.tokenizer).guess(sequence, 8).tokens) == "4567"


def test_json_is_guessed_from_the_prompts_words_and_the_replys_habits(language):
    prompt = "the fox met Ada Lovelace of London, and then Quentin Zweig of Zurich."
    person = schema_of(name=STRING, city=STRING)
    people = [
        {"name": "Ada Lovelace", "city": "London"},
        {"name": "Quentin Zweig", "city": "Zurich"},
    ]
    text = json.dumps(people, indent=2)
    cut = text.index("uentin")
    sequence = language.sequence(prompt, text[:cut], json={"type": "array", "items": person})
    guessed = language.text(Guesser(LOOKUP, language.tokenizer).guess(sequence, 12).tokens)
    assert guessed.startswith("uentin Z")
    sequence = language.sequence(prompt, json={"type": "array", "items": person})
    reply = language.encode(text)
    judged = replay(Guesser(LOOKUP, language.tokenizer), sequence, reply)
    assert sum(right for _, right in judged) > 0.6 * len(reply)


def test_a_grammar_that_fails_leaves_the_lookup(language):
    sequence = language.sequence("#12345", "#12", regex="[a-z]+")
    guesser = Guesser(LOOKUP, language.tokenizer)
    assert guesser.guess(sequence, 3) == Guess([], [])
    assert language.text(guesser.guess(sequence, 3).tokens) == "345"


def test_a_slow_grammar_is_given_up(language, monkeypatch):
    sequence = language.sequence("hello", regex="#{50}")
    guesser = Guesser(None, language.tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(forced, "thread_time", count().__next__)  # a second for every reading
        guesser.guess(sequence, 5)
    assert guesser.guess(sequence, 5) == Guess([], [])
    assert len(guesser.guess(language.sequence("hello", regex="#{50}"), 5).tokens) == 5


def test_a_scout_that_is_far_behind_catches_up_over_several_guesses(language, monkeypatch):
    ticks = count()
    monkeypatch.setattr(forced, "thread_time", lambda: next(ticks) * forced.GUESS_SECONDS / 50)
    sequence = language.sequence("hello", "#" * 120, regex="#{120}%")
    guesser = Guesser(None, language.tokenizer)
    assert [language.text(guesser.guess(sequence, 5).tokens) for _ in range(3)] == ["", "", "%"]
