r"""Rewrites JavaScript's regex spellings in Python's, so that `re` can parse both.

Where both dialects accept a spelling and mean different things by it, such as `a{,3}`, Python's
reading stays. The exceptions are `$`, `.`, `\b`, `\d`, `\s` and `\w`, which a schema's
patterns read as JavaScript does.
"""

import re
import unicodedata
import warnings
from functools import cache

import regex as unicode_regex

from ...constraints import MAX_REGEX_CHARACTERS, GrammarError
from . import patterns as p
from .patterns import Ranges

LINE_TERMINATORS = "\n\r\u2028\u2029"
JAVASCRIPT_CLASSES = {
    "d": p.ranges_of("0123456789"),
    "w": p.WORD,
    "s": p.merge(
        [
            (0x2000, 0x200B),
            *p.ranges_of(LINE_TERMINATORS + "\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"),
        ]
    ),
}

_ANY_CHARACTER, _NO_CHARACTER = "(?s:.)", r"[^\x00-\U0010ffff]"
_ESCAPE = (
    r"\\(?:[pPuN]\{[^}]*\}|[pP][A-Z]|c[A-Za-z]|u(?i:d[89ab]\w\w)\\u(?i:d[c-f]\w\w)"
    r"|u\w{4}|U\w{8}|x\w\w|[0-7]{1,3}|.)"
)
# To JavaScript `[^]` is a whole class. To Python the bracket is a member, as in `[^]]` and `[^][]`.
_ANY = r"\[\^\](?!(?:\\.|[^][\\])*\[?\])"
_TOKEN = re.compile(
    rf"(?s)\\k<[^>]*>|{_ESCAPE}|\(\?#[^)]*\)|\(\?<(?![=!])[^>]*>|\(\?[aiLmsux]*(?:-[imsx]+)?[:)]"
    rf"|{_ANY}|\[\^?+\]?+(?:\\.|[^]\\])*\]|\[\]|."
)
_MEMBER = re.compile(rf"(?s){_ESCAPE}|.")
_CLASS_ESCAPE = re.compile(r"\\([dDsSwW]$|[pP].)")


class RegexError(GrammarError):
    """The regex is malformed."""


def to_python(regex: str, *, javascript: bool = False) -> str:
    """Return `regex` in Python's dialect. With `javascript`, it keeps JavaScript's meanings."""
    if len(regex) > MAX_REGEX_CHARACTERS:
        raise RegexError(f"the regex is longer than {MAX_REGEX_CHARACTERS:,} characters")
    written, position, flags = [], 0, [set[str]()]  # the flags of each open group
    while found := _TOKEN.match(regex, position):
        token, position = found[0], found.end()
        if token == "#" and "x" in flags[-1]:
            position += len(regex[position:].partition("\n")[0])
            continue
        if switch := re.fullmatch(r"\(\?(\w*)-?(\w*)([:)])", token):
            changed = (flags[-1] | set(switch[1])) - set(switch[2])
            flags = [*flags, changed] if switch[3] == ":" else [*flags[:-1], changed]
        elif token[0] == "(" and token[-1] != ")":
            flags.append(flags[-1])
        elif token == ")" and len(flags) > 1:
            flags.pop()
        if token.startswith("(?<"):  # JavaScript permits more names than Python, and repeated ones
            token = f"(?P{token[2:]}" if f"\\k{token[2:]}" in regex else "("
        written.append(_token(token, flags[-1], javascript))
    return "".join(written)


def compile_regex(regex: str, *, javascript: bool = False) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(to_python(regex, javascript=javascript))
    except (re.error, OverflowError, ValueError) as error:
        raise invalid_regex(error) from None


def invalid_regex(error: Exception) -> RegexError:
    why = getattr(error, "msg", error)  # a position would refer to the rewritten text
    return RegexError(f"the regex is not valid in JavaScript's or Python's dialect: {why}")


def _token(token: str, flags: set[str], javascript: bool) -> str:
    if token in ("[]", "[^]"):
        return _NO_CHARACTER if token == "[]" else _ANY_CHARACTER
    if token[0] == "[" and len(token) > 1:
        return _bracketed(token, javascript)
    if _CLASS_ESCAPE.match(token):
        return _bracketed(f"[{token}]", javascript)
    if token.startswith("\\k<"):
        return f"(?P={token[3:-1]})"
    if token == r"\z" or (javascript and token == "$" and "m" not in flags):
        return r"\Z"
    if javascript and token == "." and "s" not in flags:
        return f"[^{LINE_TERMINATORS}]"
    if token in (r"\b", r"\B"):
        boundary = r"(?a:\b)" if javascript else r"\b"
        return boundary if token == r"\b" else f"(?!{boundary})"
    return _character(token)


def _bracketed(token: str, javascript: bool) -> str:
    negated = token.startswith("[^")
    members = _MEMBER.findall(token[1 + negated : -1])
    if any(_CLASS_ESCAPE.match(m) and "\\" + m[1].swapcase() + m[2:] in members for m in members):
        return _NO_CHARACTER if negated else _ANY_CHARACTER  # such as [\s\S]
    written = []
    for index, member in enumerate(members):
        if member == "-" and any(map(_CLASS_ESCAPE.match, members[max(index - 1, 0) : index + 2])):
            written.append(r"\-")  # JavaScript reads [\w-.] as three members
        elif not _CLASS_ESCAPE.match(member):
            written.append(_character(member))
        elif member[1] in "pP":
            ranges = _property(member[2:].strip("{}"), settled=(member[1] == "P") == negated)
            written.append(_spans(p.invert(ranges) if member[1] == "P" else ranges))
        elif javascript:
            ranges = JAVASCRIPT_CLASSES[member[1].lower()]
            written.append(_spans(p.invert(ranges) if member[1].isupper() else ranges))
        else:
            written.append(member)
    return f"[{'^' * negated}{''.join(written)}]"


def _character(token: str) -> str:
    if braced := re.fullmatch(r"\\u\{([\da-fA-F]+)\}", token):
        return f"\\U{int(braced[1], 16):08x}"
    if re.fullmatch(r"(\\u[\da-fA-F]{4}){2}", token):  # a surrogate pair
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
    if re.fullmatch(r"\\c[A-Za-z]", token):
        return f"\\x{ord(token[2]) % 32:02x}"
    return token


def _spans(ranges: Ranges) -> str:
    # An empty class cannot be written, but no text holds a surrogate.
    return "".join(f"\\U{a:08x}-\\U{b - 1:08x}" for a, b in ranges or [p.SURROGATES])


@cache
def _property(name: str, settled: bool) -> Ranges:
    """Return the code points that have a Unicode property.

    `settled` leaves out those newer than Python's own tables, which a client may not know yet.
    """
    try:
        runs = unicode_regex.finditer(rf"\p{{{name}}}+", _code_points())
    except unicode_regex.error:
        raise RegexError(f"{name[:40]!r} is not a Unicode property") from None
    ranges = p.merge(run.span() for run in runs)
    if settled and not p.contains(ranges, p.CODE_POINT_END - 1):
        codes = (code for start, end in ranges for code in range(start, end))
        new = [(code, code + 1) for code in codes if unicodedata.category(chr(code)) == "Cn"]
        return p.subtract(ranges, new)
    return ranges


@cache
def _code_points() -> str:
    return "".join(map(chr, range(p.CODE_POINT_END)))
