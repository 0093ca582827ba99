"""Writes an object as Qwen3-Coder's XML parameters, where a string is raw text.

A parser reads a value as JSON if it parses as a type that the schema admits, other than a string.
Otherwise it takes the raw text. So a raw string here never looks like such a value.
"""

from collections.abc import Callable

from ..ebnf import Rule, quoted
from ..regex import patterns as p
from ..regex.converter import PatternConverter
from ..regex.parser import fullmatch_pattern
from .converter import Alternatives, SchemaConverter
from .document import Conjunction, Document
from .keywords import KEYWORDS_BY_TYPE
from .narrowing import make_disjoint, refuse_unsupported, string_sets
from .objects import MemberSyntax, ObjectConverter
from .scalars import empty_reason, keyword_errors
from .schema import FALSE, KeywordError, Schema

_OPENER, _CLOSER = "<parameter=", "</parameter>"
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


class XmlConverter(SchemaConverter):
    strings = p.complement(p.concat(p.ANYTHING, p.literal(_CLOSER), p.ANYTHING))

    def __init__(self, document: Document, relax: Callable[[KeywordError], bool]) -> None:
        super().__init__(document, relax)
        self._raw = PatternConverter(self.builder, in_json=False)
        syntax = MemberSyntax(
            name=quoted,
            key=lambda pattern, *lengths: self._raw.bounded(
                p.intersection(pattern, fullmatch_pattern(_KEY)), *lengths
            ),
            member=lambda key, nodes: [
                *(quoted(_OPENER), key, quoted(">\n")),
                *(self.deferred(nodes, self._parameter), quoted(f"\n{_CLOSER}\n")),
            ],
            separator=[],
            distinct_keys=False,
        )
        self._parameters = ObjectConverter(document, self.builder, syntax)

    def root(self) -> Rule:
        return self.deferred([self.document.root], self._arguments)

    def _arguments(self, nodes: list[Schema]) -> Alternatives:
        alternatives: Alternatives = []
        for each in self.document.expand(nodes):
            if (values := self.document.enum_values(each)) is not None:
                objects = [_spelled_out(v, each.path) for v in values if isinstance(v, dict)]
                alternatives += [a for schema in objects for a in self._arguments([schema])]
            elif each.may_have_type("object"):
                refuse_unsupported(each, "any")
                narrowed = make_disjoint(self.document, each, "object")
                members, may_be_empty, _ = self._parameters.members(narrowed)
                why = empty_reason(narrowed, "object")
                rule = self.builder.add([members], *[[]] * may_be_empty, empty_reason=why)
                alternatives.append([rule])
        return alternatives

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
            return [[self._raw.rule(raw)]]
        alternatives = self.json_value(nodes, strings=False)
        for each, pattern, shortest, longest in string_sets(self.document, nodes, generated=True):
            with keyword_errors(each, "string"):
                text = self._raw.bounded(p.intersection(raw, pattern), shortest, longest)
            alternatives.append([text])
        return alternatives


def _admits_all(conjunction: Conjunction, kind: str) -> bool:
    limits = KEYWORDS_BY_TYPE.get(kind, set()) | _LIMIT_ANY_TYPE
    is_limited = any(limits & node.keys() for node in conjunction.nodes)
    return kind in conjunction.possible_types() and not (is_limited or conjunction.excluded)


def _spelled_out(value: dict[str, object], path: str) -> Schema:
    properties = {name: Schema({"const": inner}, path) for name, inner in value.items()}
    return Schema(
        {"properties": properties, "required": list(value), "additionalProperties": FALSE}, path
    )
