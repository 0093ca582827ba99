r"""Turns a regex into a `Pattern`. It may use Python's spellings or JavaScript's.

Regex dialects disagree on details, such as whether `\w` is ASCII only. By default the pattern
under-approximates: it matches only what every dialect matches. Under a negation, that requires the
operand to over-approximate, matching whatever any dialect does. The `superset` flag selects this.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from string import ascii_letters, digits

from ...constraints import GrammarError
from . import patterns as p
from . import syntax
from .dialect import JAVASCRIPT_CLASSES, LINE_TERMINATORS, invalid_regex, to_python
from .patterns import ANYTHING, EPSILON, NOTHING, Pattern, Ranges

_ASCII_CLASSES = {"DIGIT": digits, "SPACE": " \t\n\r\f\v", "WORD": ascii_letters + digits + "_"}


def fullmatch_pattern(regex: str) -> Pattern:
    """Return the language of the strings that `re.fullmatch` accepts."""
    terms, flags = _parse(regex)
    return p.settle(_PatternBuilder(flags).build(terms, EPSILON, at_start=True), 0)


def search_pattern(regex: str, *, superset: bool = False) -> Pattern:
    """Return the language of the strings in which a schema's pattern finds a match."""
    terms, flags = _parse(regex)
    builder = _PatternBuilder(flags, superset, javascript=True)
    later = p.concat(ANYTHING, p.ANY_CHARACTER, builder.build(terms, ANYTHING, at_start=False))
    return p.settle(p.union(builder.build(terms, ANYTHING, at_start=True), later), 0)


def _parse(regex: str) -> tuple[list[syntax.Term], int]:
    try:
        return syntax.parse(to_python(regex))
    except (re.error, OverflowError, ValueError) as error:
        raise invalid_regex(error) from None


@dataclass(frozen=True)
class _PatternBuilder:
    flags: int
    superset: bool = False
    javascript: bool = False  # whether JavaScript is among the dialects

    def build(self, terms: list[syntax.Term], rest: Pattern, at_start: bool | None) -> Pattern:
        """Return the pattern for `terms` followed by `rest`.

        It is built from right to left, because `$` and lookaheads constrain what follows them.
        `at_start` says whether the first term is at the start of the text, which decides `^`. It
        is None when that depends on the text.
        """
        starts = []
        for term in terms:
            starts.append(at_start)
            if at_start is not False:
                at_start = False if term.min_width else None if term.max_width else at_start
        for term, start in reversed(list(zip(terms, starts, strict=True))):
            rest = self._prepend(term.node, rest, start)
        return rest

    def _prepend(self, node: syntax.Node, rest: Pattern, at_start: bool | None) -> Pattern:
        match node:
            case syntax.Dot():
                newlines = LINE_TERMINATORS if self.javascript and not self.superset else "\n"
                excluded = p.ranges_of("" if self.flags & re.DOTALL else newlines)
                return p.concat(p.chars(p.invert(excluded)), rest)
            case syntax.CharSet(members, negated=False):
                return p.concat(p.chars(self._ranges(members)), rest)
            case syntax.CharSet(members):
                return p.concat(p.chars(p.invert(self._negated()._ranges(members))), rest)
            case syntax.Group(body, added_flags, removed_flags):
                builder = replace(self, flags=(self.flags | added_flags) & ~removed_flags)
                return builder.build(body, rest, at_start)
            case syntax.Alternation(branches, has_assertion=True):
                return p.union(*(self.build(branch, rest, at_start) for branch in branches))
            case syntax.Alternation(branches):
                return p.concat(p.union(*(self.build(b, EPSILON, False) for b in branches)), rest)
            case syntax.Repetition(body, min_count, max_count, has_assertion=False):
                repeated = p.repeat(self.build(body, EPSILON, False), min_count, max_count)
                return p.concat(repeated, rest)
            case syntax.Repetition(body, min_count=0, max_count=1):
                return p.union(self.build(body, rest, at_start), rest)
            case syntax.Repetition():
                raise GrammarError("anchors and lookaheads inside a repeat are not supported")
            case syntax.Anchor("word boundary"):
                return self._word_boundary(rest)
            case syntax.Anchor() if self.flags & re.MULTILINE:
                raise GrammarError("anchors under the multiline flag are not supported")
            case syntax.Anchor("start"):
                return rest if (self.superset if at_start is None else at_start) else NOTHING
            case syntax.Anchor():  # Python's `$` also matches before a final newline
                return p.intersection(
                    rest, p.repeat(p.any_of("\n"), 0, 1) if self.superset else EPSILON
                )
            case syntax.Lookahead(body, negated=False):
                return p.intersection(rest, self.build(body, ANYTHING, at_start))
            case syntax.Lookahead(body):
                return p.intersection(
                    rest, p.complement(self._negated().build(body, ANYTHING, at_start))
                )
            case syntax.NeverMatches():
                return NOTHING
            case syntax.Unsupported(feature):
                raise GrammarError(f"{feature} are not supported in a regex")

    def _word_boundary(self, rest: Pattern) -> Pattern:
        """Beside a character that is not ASCII, only some dialects see a boundary."""
        no_word, word, unclear = (p.concat(p.chars(r), ANYTHING) for r in p.CHARACTER_KINDS)
        unclear = unclear if self.superset else NOTHING
        return p.after(
            p.intersection(rest, p.union(word, unclear)),
            p.intersection(rest, p.union(no_word, EPSILON, unclear)),
            rest if self.superset else NOTHING,
        )

    def _negated(self) -> "_PatternBuilder":
        """Return the builder for the operand of a negation, which approximates the other way."""
        return replace(self, superset=not self.superset)

    def _ranges(self, members: list[syntax.CharRange | syntax.Category]) -> Ranges:
        ranges: list[tuple[int, int]] = []
        for member in members:
            if isinstance(member, syntax.CharRange):
                ranges += self._fold_case((member,))
            elif member.negated:
                ranges += p.invert(_category(member.name, not self.superset, self.javascript))
            else:
                ranges += _category(member.name, self.superset, self.javascript)
        return p.merge(ranges)

    def _fold_case(self, ranges: Ranges) -> Ranges:
        if not self.flags & re.IGNORECASE:
            return ranges
        letters = [letter for letter in ascii_letters if p.contains(ranges, ord(letter))]
        folded = [*ranges, *p.ranges_of("".join(letters).swapcase())]
        if self.superset:  # Unicode case folding maps these four non-ASCII letters to i, k and s
            folded += p.ranges_of("\u0130\u0131\u017f\u212a")
            if ranges[-1][1] > 128:
                folded += [*p.NOT_ASCII, *p.ranges_of("iksIKS")]
        return p.merge(folded)


@cache
def _category(name: str, superset: bool, javascript: bool) -> Ranges:
    if javascript and name == "SPACE":  # the dialects differ in only six characters
        spaces, python = JAVASCRIPT_CLASSES["s"], _category(name, True, False)
        return p.merge(spaces + python) if superset else p.subtract(spaces, p.invert(python))
    ascii_only = p.ranges_of(_ASCII_CLASSES[name])
    if not superset:
        return ascii_only
    if name == "WORD":  # Unicode's word characters span about 700 ranges, so take all non-ASCII
        return ascii_only + p.NOT_ASCII
    belongs = str.isdecimal if name == "DIGIT" else str.isspace
    return p.ranges_of(filter(belongs, map(chr, range(0x20000))))
