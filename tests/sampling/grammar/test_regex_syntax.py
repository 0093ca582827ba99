"""Pins what regex/syntax.py relies on in CPython's private `re._parser`."""

import importlib
import math
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ADAPTER = "sampling/grammar/regex/syntax.py"
CHANGED = (
    f"the private re._parser has moved or changed in Python {sys.version.split()[0]}; "
    f"adapt {ADAPTER}, the only module that uses it"
)


@pytest.fixture
def syntax():
    try:
        return importlib.import_module("tokenloom.sampling.grammar.regex.syntax")
    except ImportError as error:
        pytest.fail(f"{CHANGED}: {error!r}")


def parse(syntax, regex):
    try:
        return syntax.parse(regex)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        pytest.fail(f"{CHANGED}: {regex!r} raised {error!r}")


def test_each_construct_parses_to_its_node(syntax):
    s = syntax
    a, b = s.CharRange(97, 98), s.CharRange(98, 99)
    just_a, dot = [s.Term(s.CharSet([a]), 1, 1)], [s.Term(s.Dot(), 1, 1)]
    end = [s.Term(s.Anchor("end"), 0, 0)]
    expected = {
        "a": s.CharSet([a]),
        "[^a]": s.CharSet([a], negated=True),
        r"[^b0-9\s]": s.CharSet([b, s.CharRange(48, 58), s.Category("SPACE")], negated=True),
        r"\d": s.CharSet([s.Category("DIGIT")]),
        r"\W": s.CharSet([s.Category("WORD", negated=True)]),
        ".": s.Dot(),
        "(a)": s.Group(just_a),
        "(?i-s:a)": s.Group(just_a, re.IGNORECASE, re.DOTALL),
        "a|.": s.Alternation([just_a, dot]),
        "a|$": s.Alternation([just_a, end], has_assertion=True),
        "a*": s.Repetition(just_a, 0, math.inf),
        "a{2,3}?": s.Repetition(just_a, 2, 3),
        "($)?": s.Repetition([s.Term(s.Group(end), 0, 0)], 0, 1, has_assertion=True),
        "^": s.Anchor("start"),
        r"\A": s.Anchor("start"),
        "$": s.Anchor("end"),
        r"\Z": s.Anchor("end"),
        r"\b": s.Anchor("word boundary"),
        r"\B": s.Anchor("word boundary"),
        "(?=a)": s.Lookahead(just_a),
        "(?!a)": s.Lookahead(just_a, negated=True),
        "(?<=a)": s.Unsupported("lookbehinds"),
        "(?<!a)": s.Unsupported("lookbehinds"),
        r"(a)\1": s.Unsupported("backreferences"),
        "(a)(?(1)b)": s.Unsupported("conditionals"),
        "(?>a)": s.Unsupported("atomic groups"),
        "a*+": s.Unsupported("possessive repeats"),
    }
    assert {regex: parse(s, regex)[0][-1].node for regex in expected} == expected, CHANGED
    ((never, _, _),), _ = parse(s, "(?!)")
    assert never in (s.NeverMatches(), s.Lookahead([], negated=True)), CHANGED


def test_widths_and_global_flags_are_reported(syntax):
    terms, flags = parse(syntax, "(?s)^a?(b|cd){2}")
    assert [(term.min_width, term.max_width) for term in terms] == [(0, 0), (0, 1), (2, 4)], CHANGED
    assert flags & (re.DOTALL | re.IGNORECASE | re.MULTILINE) == re.DOTALL, CHANGED


def test_bad_syntax_raises_the_public_error(syntax):
    with pytest.raises(re.error):
        parse(syntax, "(")


def test_only_the_adapter_imports_the_private_parser():
    private = re.compile(r"(?m)^\s*(from re import .*\b_\w|(from|import) (re\._|sre_))")
    sources = [
        path for name in ("engine", "sampling", "server") for path in (ROOT / name).rglob("*.py")
    ]
    assert [path for path in sources if private.search(path.read_text())] == [ROOT / ADAPTER]
