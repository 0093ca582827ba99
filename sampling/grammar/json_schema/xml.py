"""Writes arguments in the tags of Qwen3-Coder or GLM, where a string is raw text.

A parser reads a value as JSON if it parses as a type that the schema admits, other than a string.
Otherwise it takes the raw text. So a raw string here never looks like such a value.
"""

from typing import ClassVar

from ..ebnf import quoted
from ..regex import patterns as p
from ..regex.parser import fullmatch_pattern
from .arguments import ArgumentsConverter
from .converter import Alternatives
from .document import Conjunction
from .keywords import KEYWORDS_BY_TYPE
from .narrowing import string_sets
from .objects import MemberSyntax
from .scalars import keyword_errors
from .schema import Schema

_KEY = r"[^<>\s]([^<>\n]*[^<>\s])?"
_SPACE = r"[^\S]*"  # Unicode's too, where \s would give only ASCII
_LIMIT_ANY_TYPE = {"enum", "const", "not", "if", "unevaluatedItems", "unevaluatedProperties"}
_LOOKS_LIKE = {
    "object": r"\{.*\}",
    "array": r"\[.*\]",
    "number": r"-?((0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|Infinity)|NaN",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}


def _without(tag: str) -> p.Pattern:
    return p.complement(p.concat(p.ANYTHING, p.literal(tag), p.ANYTHING))


class XmlConverter(ArgumentsConverter):
    tags: ClassVar[tuple[str, str, str]]  # before the key, before the value, and after it

    def argument_syntax(self) -> MemberSyntax:
        before, between, after = map(quoted, self.tags)
        return MemberSyntax(
            name=quoted,
            key=self.raw_keys(_KEY),
            member=lambda key, nodes: [
                *(before, key, between),
                *(self.deferred(nodes, self._parameter), after),
            ],
            separator=[],
            distinct_keys=False,
        )

    def _parameter(self, nodes: list[Schema]) -> Alternatives:
        conjunctions = self.document.expand(nodes)
        # Text that looks like a type is harmless if every value of that type is valid.
        kinds = [
            kind
            for kind in _LOOKS_LIKE
            if any(each.may_have_type(kind) for each in conjunctions)
            and not any(_admits_all(each, kind) for each in conjunctions)
        ]
        lookalikes = [
            fullmatch_pattern(rf"(?s){_SPACE}({_LOOKS_LIKE[kind]}){_SPACE}") for kind in kinds
        ]
        raw = p.intersection(self.strings, p.complement(p.union(*lookalikes)))
        if any(not any(each.nodes) for each in conjunctions):  # any text is valid, however read
            return [[self.raw.rule(raw)]]
        alternatives = self.json_value(nodes, strings=False)
        for each, pattern, shortest, longest in string_sets(self.document, nodes, generated=True):
            with keyword_errors(each, "string"):
                text = self.raw.bounded(p.intersection(raw, pattern), shortest, longest)
            alternatives.append([text])
        return alternatives


class QwenXmlConverter(XmlConverter):
    tags = "<parameter=", ">\n", "\n</parameter>\n"
    strings = _without("</parameter>")


class GlmXmlConverter(XmlConverter):
    tags = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"
    strings = _without("</arg_value>")


class GlmXmlLinesConverter(GlmXmlConverter):
    tags = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"


def _admits_all(conjunction: Conjunction, kind: str) -> bool:
    limits = KEYWORDS_BY_TYPE.get(kind, set()) | _LIMIT_ANY_TYPE
    is_limited = any(limits & node.keys() for node in conjunction.nodes)
    return kind in conjunction.possible_types() and not (is_limited or conjunction.excluded)
