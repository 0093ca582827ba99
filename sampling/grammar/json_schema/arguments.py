"""Writes a call's arguments with no braces around them, each in the call format's own syntax."""

import json
import re
from collections.abc import Callable

from ..ebnf import Rule, quoted
from ..regex import patterns as p
from ..regex.converter import PatternConverter
from ..regex.parser import fullmatch_pattern
from .converter import Alternatives, SchemaConverter
from .document import Document
from .narrowing import make_disjoint, refuse_unsupported
from .objects import MemberSyntax, ObjectConverter
from .scalars import empty_reason
from .schema import FALSE, KeywordError, Schema

_KEYWORD = r"[A-Za-z0-9_$.-]+"


class ArgumentsConverter(SchemaConverter):
    def __init__(self, document: Document, relax: Callable[[KeywordError], bool]) -> None:
        super().__init__(document, relax)
        self.raw = PatternConverter(self.builder, in_json=False)
        self._parameters = ObjectConverter(document, self.builder, self.argument_syntax())

    def argument_syntax(self) -> MemberSyntax:
        raise NotImplementedError

    def raw_keys(self, regex: str) -> Callable[[p.Pattern, int, float], Rule]:
        """Return a `MemberSyntax.key` for unquoted keys, which must also match `regex`."""
        return lambda pattern, shortest, longest: self.raw.bounded(
            p.intersection(pattern, fullmatch_pattern(regex)), shortest, longest
        )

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


class KeywordsConverter(ArgumentsConverter):
    """Python's keyword arguments with JSON values, as OLMo 3 writes them: `a=1, b="c"`."""

    def argument_syntax(self) -> MemberSyntax:
        return MemberSyntax(
            name=lambda key: quoted(key if re.fullmatch(_KEYWORD, key) else json.dumps(key)),
            key=self.raw_keys(_KEYWORD),
            member=lambda key, nodes: [key, quoted("="), self.value(nodes)],
            separator=[quoted(", ")],
            distinct_keys=False,
        )


def _spelled_out(value: dict[str, object], path: str) -> Schema:
    properties = {name: Schema({"const": inner}, path) for name, inner in value.items()}
    return Schema(
        {"properties": properties, "required": list(value), "additionalProperties": FALSE}, path
    )
