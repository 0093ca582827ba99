"""Walks grammars through the engine's own matcher, at random or along a given text."""

import random

import numpy as np

from tokenloom.sampling import SamplingParams
from tokenloom.sampling.grammar.compiler import Grammar, GrammarVocabulary
from tokenloom.sampling.grammar.matcher import GrammarMatcher
from tokenloom.sampling.grammar.worker import Compiler, to_source
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams, Vocabulary

# Every byte, tokens that straddle JSON's punctuation, and at the end an end token.
STRADDLERS = ['":', '",', '"}', '{"', "\\n", "n and", '\\"', "aaaaaaaaaaa", "10", ".5", "語", "0]"]
STRADDLERS += ['","', '", "', 'a",', '["', '"]', ' "', "},", ',"', "true", "red", "  "]
PIECES = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in STRADDLERS), b""]
END = len(PIECES) - 1
VOCABULARY, COMPILER = GrammarVocabulary.of(PIECES), Compiler(PIECES)
PARAMS = PreparedParams(ResolvedParams(), Vocabulary(len(PIECES), len(PIECES), frozenset([END])))


def source_of(kind, constraint):
    (item,) = SamplingParams(structured_outputs={kind: constraint}).structured_outputs.items()
    return to_source(*item)


def compiled(kind, constraint):
    source = source_of(kind, constraint)
    return Grammar(source, COMPILER.compile(source), VOCABULARY, None)


def permitted(matcher):
    matcher.fill()
    if matcher.error is not None:
        raise matcher.error
    return np.unpackbits(matcher.mask.view(np.uint8), bitorder="little").nonzero()[0]


def walk(grammar, rng, closing=None):
    """A random text of the grammar. It must meet no dead end; None if it goes on too long."""
    weights = np.ones(len(PIECES))
    weights[[*b'"]},', END]] = closing or rng.choice([3, 30, 300])
    weights[[*b"ab\\\xed", *range(256, END)]] = 6
    matcher, text = GrammarMatcher(grammar, PARAMS), b""
    for _ in range(1500):
        allowed = permitted(matcher)
        (token,) = rng.choices(allowed.tolist(), weights[allowed])
        if token == END:
            return text.decode()
        matcher.advance(token)
        text += PIECES[token]
    return None


def texts(grammar, count=20, seed=0, closing=None):
    rng = random.Random(seed)
    return [text for _ in range(count) if (text := walk(grammar, rng, closing)) is not None]


def accepts(grammar, text):
    """Whether a model may write `text` and stop. Bytes and the longest tokens must agree."""
    verdicts = {_accepts(grammar, text.encode(), longest) for longest in (False, True)}
    assert len(verdicts) == 1, text
    return verdicts.pop()


def _accepts(grammar, rest, longest):
    matcher = GrammarMatcher(grammar, PARAMS)
    while rest:
        fitting = [t for t in range(256, END) if longest and rest.startswith(PIECES[t])]
        token = max([rest[0], *fitting], key=lambda t: len(PIECES[t]))
        if token not in permitted(matcher):
            return False
        matcher.advance(token)
        rest = rest[len(PIECES[token]) :]
    return END in permitted(matcher)
