"""The syntax tree of a regex in Python's dialect.

No public parser reads that dialect, so this module calls CPython's private `re._parser` and
copies its output into the node types below. Nothing else may import `re._parser` or depend on its
output. tests/sampling/grammar/test_regex_syntax.py fails if a new Python changes either.
"""

import math
import warnings
from dataclasses import dataclass
from re import _parser  # pyright: ignore[reportAttributeAccessIssue]
from typing import Any, Literal, NamedTuple


class CharRange(NamedTuple):
    start: int
    end: int  # exclusive


class Category(NamedTuple):
    r"""One of `\d`, `\s` and `\w`, or with `negated`, one of `\D`, `\S` and `\W`."""

    name: str  # DIGIT, SPACE or WORD
    negated: bool = False


@dataclass(frozen=True)
class CharSet:
    """A bracketed class. A literal or a category on its own is a class with one member."""

    members: list[CharRange | Category]
    negated: bool = False


@dataclass(frozen=True)
class Dot:
    pass


@dataclass(frozen=True)
class Group:
    body: list["Term"]
    added_flags: int = 0
    removed_flags: int = 0


@dataclass(frozen=True)
class Alternation:
    branches: list[list["Term"]]
    has_assertion: bool = False  # an anchor or a lookaround occurs inside, at any depth


@dataclass(frozen=True)
class Repetition:
    """A greedy or a lazy repeat. They match the same strings, so they share a node."""

    body: list["Term"]
    min_count: int
    max_count: float
    has_assertion: bool = False  # as in `Alternation`


@dataclass(frozen=True)
class Anchor:
    kind: Literal["start", "end", "word boundary"]


@dataclass(frozen=True)
class Lookahead:
    body: list["Term"]
    negated: bool = False


@dataclass(frozen=True)
class NeverMatches:
    """What some Python versions turn `(?!)` into."""


@dataclass(frozen=True)
class Unsupported:
    feature: str  # a plural noun, for the error message


Node = (
    CharSet
    | Dot
    | Group
    | Alternation
    | Repetition
    | Anchor
    | Lookahead
    | NeverMatches
    | Unsupported
)


class Term(NamedTuple):
    """One element of a concatenation, with bounds on how many characters it consumes."""

    node: Node
    min_width: int
    max_width: int


_UNSUPPORTED = {
    "ASSERT": "lookbehinds",
    "ASSERT_NOT": "lookbehinds",
    "GROUPREF": "backreferences",
    "GROUPREF_EXISTS": "conditionals",
    "ATOMIC_GROUP": "atomic groups",
    "POSSESSIVE_REPEAT": "possessive repeats",
}


def parse(regex: str) -> tuple[list[Term], int]:
    """Return the regex's terms and its global flags. Raises what `re.compile` would on syntax."""
    with warnings.catch_warnings(action="ignore"):
        parsed = _parser.parse(regex)
    return _terms(parsed), parsed.state.flags


def _terms(parsed: Any) -> list[Term]:
    terms = []
    for op, value in parsed:
        width = _parser.SubPattern(parsed.state, [(op, value)]).getwidth()
        terms.append(Term(_node(str(op), value), *width))
    return terms


def _node(op: str, value: Any) -> Node:
    match op:
        case "ANY":
            return Dot()
        case "LITERAL" | "NOT_LITERAL":
            return CharSet([_member("LITERAL", value)], negated=op == "NOT_LITERAL")
        case "IN":
            negated = str(value[0][0]) == "NEGATE"
            members = value[1:] if negated else value
            return CharSet([_member(str(kind), member) for kind, member in members], negated)
        case "SUBPATTERN":
            _, added_flags, removed_flags, body = value
            return Group(_terms(body), added_flags, removed_flags)
        case "BRANCH":
            return Alternation([_terms(branch) for branch in value[1]], _has_assertion(value))
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = value
            max_count = math.inf if max_count == _parser.MAXREPEAT else max_count
            return Repetition(_terms(body), min_count, max_count, _has_assertion(body))
        case "AT" if str(value).startswith("AT_BEGINNING"):
            return Anchor("start")
        case "AT":
            return Anchor("end" if str(value).startswith("AT_END") else "word boundary")
        case "ASSERT" | "ASSERT_NOT" if value[0] == 1:  # the direction is -1 in a lookbehind
            return Lookahead(_terms(value[1]), negated=op == "ASSERT_NOT")
        case "FAILURE":
            return NeverMatches()
        case _:
            return Unsupported(_UNSUPPORTED.get(op, op))


def _member(op: str, value: Any) -> CharRange | Category:
    if op == "CATEGORY":  # such as CATEGORY_NOT_DIGIT
        return Category(str(value).rpartition("_")[2], negated="_NOT_" in str(value))
    first, last = value if op == "RANGE" else (value, value)
    return CharRange(first, last + 1)


def _has_assertion(value: Any) -> bool:
    if isinstance(value, _parser.SubPattern):
        return any(
            str(op) in ("AT", "ASSERT", "ASSERT_NOT") or _has_assertion(inner)
            for op, inner in value
        )
    return isinstance(value, list | tuple) and any(map(_has_assertion, value))
