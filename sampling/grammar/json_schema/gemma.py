"""Writes a value as Gemma 4 writes a call's arguments: `{a:1,b:<|"|>raw text<|"|>}`."""

import json
from collections.abc import Callable
from typing import Any

from ..ebnf import Rule, Symbol, quoted
from ..gemma_values import BARE_KEY, QUOTE, spell_key, spell_value
from ..regex import patterns as p
from ..regex.converter import PatternConverter
from ..regex.parser import fullmatch_pattern
from .converter import Alternatives, SchemaConverter
from .document import Conjunction, Document
from .objects import MemberSyntax, ObjectConverter
from .scalars import empty_reason, keyword_errors, size_limits, string_pattern
from .schema import KeywordError

_QUOTE_IN_JSON = json.dumps(QUOTE)[1:-1]


class GemmaConverter(SchemaConverter):
    strings = p.complement(p.concat(p.ANYTHING, p.literal(QUOTE), p.ANYTHING))
    guards_repeats = False

    def __init__(self, document: Document, relax: Callable[[KeywordError], bool]) -> None:
        super().__init__(document, relax)
        self._raw = PatternConverter(self.builder, in_json=False)
        self.space = self.builder.add([])
        self.comma = [quoted(",")]
        syntax = MemberSyntax(
            name=lambda key: quoted(spell_key(key)),
            key=lambda pattern, *lengths: self._raw.bounded(
                p.intersection(pattern, fullmatch_pattern(BARE_KEY)), *lengths
            ),
            member=lambda key, nodes: [key, quoted(":"), self.value(nodes)],
            separator=self.comma,
            distinct_keys=False,
            alphabetical=True,  # the template sorts a tool's properties, and so does the model
        )
        self.objects = ObjectConverter(document, self.builder, syntax)

    def constants(self, values: list[Any]) -> Alternatives:
        """A raw string cannot hold its own quote."""
        return [[quoted(spell_value(v))] for v in values if _QUOTE_IN_JSON not in json.dumps(v)]

    def string(self, conjunction: Conjunction) -> Rule:
        with keyword_errors(conjunction, "string"):
            pattern = p.intersection(self.strings, string_pattern(self.document, conjunction))
            text = self._raw.bounded(pattern, *size_limits(conjunction, "Length"))
        symbols: list[Symbol] = [quoted(QUOTE), text, quoted(QUOTE)]
        return self.builder.add(symbols, empty_reason=empty_reason(conjunction, "string"))
