"""Converts a JSON schema to a grammar that generates only valid instances, or refuses it.

The grammar may accept less than the schema allows, but never more, except that it leaves repeated
items to `distinct`. docs/structured-output.md lists each such restriction.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..distinct import CAPTURE
from ..ebnf import GrammarBuilder, Rule, Symbol, quoted
from ..regex import patterns as p
from ..regex.converter import PatternConverter
from ..regex.parser import fullmatch_pattern
from .document import Conjunction, Document
from .narrowing import make_disjoint, refuse_unsupported
from .objects import MemberSyntax, ObjectConverter
from .scalars import ScalarConverter, empty_reason, size_limits
from .schema import KeywordError, Schema, cannot_enforce

WHITESPACE = r" ?|\n[ \t]{0,16}"
_ON_KEYS = ("propertyNames", "patternProperties", "additionalProperties", "minProperties")

Alternatives = list[Sequence[Symbol]]


def _constant(value: Any) -> str:
    return quoted(json.dumps(value, ensure_ascii=False))


class SchemaConverter:
    """`relax` is given each refusal. It returns whether it has dropped the keywords at fault."""

    strings = p.ANYTHING  # what any string may hold
    guards_repeats = True  # the guard in `distinct` reads only JSON

    def __init__(self, document: Document, relax: Callable[[KeywordError], bool]) -> None:
        self.document, self._relax = document, relax
        self.builder = GrammarBuilder()
        self.scalars = ScalarConverter(document, self.builder, self.strings)
        whitespace = fullmatch_pattern(WHITESPACE)
        self.space = PatternConverter(self.builder, in_json=False).rule(whitespace)
        self.comma: list[Symbol] = [quoted(","), self.space]
        colon = self.builder.add([quoted(":")], [quoted(": ")])
        syntax = MemberSyntax(
            name=_constant,
            key=self.scalars.text,
            member=lambda key, nodes: [key, colon, self.value(nodes)],
            separator=self.comma,
        )
        self.objects = ObjectConverter(document, self.builder, syntax)
        self._values: dict[tuple[Any, ...], Rule] = {}
        self._pending: list[tuple[Rule, Callable[[], Alternatives]]] = []

    def convert(self) -> str:
        root = self.root()
        for rule, write in self._pending:  # the loop body appends to this list
            rule.alternatives = self._attempt(write)
        return self.builder.to_ebnf(root)

    def root(self) -> Rule:
        return self.value([self.document.root])

    def value(self, nodes: list[Schema]) -> Rule:
        """Return the rule for a JSON value that satisfies all of `nodes`."""
        return self.deferred(nodes, self.json_value)

    def deferred(self, nodes: list[Schema], write: Callable[[list[Schema]], Alternatives]) -> Rule:
        """Return a rule that `convert` fills in later, which lets a schema refer to itself."""
        nodes = [node for node in dict.fromkeys(nodes) if node]
        if (key := (write, *nodes)) not in self._values:
            rule = self._values[key] = self.builder.add()
            if nodes:
                named = "false" if nodes[-1].is_false else ", ".join(list(nodes[-1])[:8])
                rule.empty_reason = KeywordError(
                    f"no finite value satisfies {named} at {nodes[-1].path}",
                    [(nodes[-1], keyword) for keyword in nodes[-1]],
                )
            self._pending.append((rule, lambda: write(nodes)))
        return self._values[key]

    def json_value(self, nodes: list[Schema], *, strings: bool = True) -> Alternatives:
        found = (a for c in self.document.expand(nodes) for a in self._alternatives(c, strings))
        return list(dict.fromkeys(map(tuple, found)))

    def constants(self, values: list[Any]) -> Alternatives:
        return [[_constant(value)] for value in values]

    def string(self, conjunction: Conjunction) -> Rule:
        return self.scalars.string(conjunction)

    def _attempt(self, write: Callable[[], Alternatives]) -> Alternatives:
        while True:
            try:
                return write()
            except KeywordError as error:
                if not self._relax(error):
                    raise

    def _alternatives(self, conjunction: Conjunction, strings: bool) -> Alternatives:
        if (values := self.document.enum_values(conjunction)) is not None:
            return self.constants([v for v in values if strings or not isinstance(v, str)])
        refuse_unsupported(conjunction, "any")
        alternatives: Alternatives = []
        for kind in conjunction.generated_types():
            if kind in ("boolean", "null"):
                values = [True, False] if kind == "boolean" else [None]
                alternatives += [
                    [_constant(v)] for v in values if self.document.is_valid(conjunction.nodes, v)
                ]
            elif strings or kind != "string":
                narrowed = make_disjoint(self.document, conjunction, kind)
                if kind == "object":
                    alternatives.append([self._object(narrowed)])
                elif kind == "array":
                    alternatives.append([self._array(narrowed)])
                elif kind == "string":
                    alternatives.append([self.string(narrowed)])
                else:
                    alternatives.append([self.scalars.number(narrowed, kind)])
        return alternatives

    def _enclose(
        self, kind: str, content: Rule, conjunction: Conjunction, *, empty: bool, distinct: bool
    ) -> Rule:
        opener, closer = map(quoted, "[]" if kind == "array" else "{}")
        alternatives: Alternatives = [[opener, closer]] if empty else []
        if distinct and self.guards_repeats:
            opener = self.builder.add([opener], capture=CAPTURE)
        alternatives.append([opener, self.space, content, self.space, closer])
        return self.builder.add(*alternatives, empty_reason=empty_reason(conjunction, kind))

    def _object(self, conjunction: Conjunction) -> Rule:
        content, empty, has_unnamed = self.objects.members(conjunction)
        # An object about which nothing is said, as in `json_object`, is spared the guard's cost.
        distinct = has_unnamed and any(any(conjunction.values(key)) for key in _ON_KEYS)
        return self._enclose("object", content, conjunction, empty=empty, distinct=distinct)

    def _array(self, conjunction: Conjunction) -> Rule:
        min_count, max_count = size_limits(conjunction, "Items")
        layouts = [(n.get("prefixItems", []), n.optional("items")) for n in conjunction.nodes]
        prefix_length = max((len(first) for first, _ in layouts), default=0)
        if prefix_length and not any(others for _, others in layouts):
            max_count = min(max_count, max(prefix_length, min_count))

        def schemas(index: int) -> list[Schema]:
            return [n for first, others in layouts for n in first[index : index + 1] or others]

        sets = [node for node in conjunction.nodes if node.get("uniqueItems") and max_count > 1]
        if sets and not self.guards_repeats:
            raise cannot_enforce("uniqueItems", sets[0], "this format's values are not JSON")
        if sets and min_count > 1 and not prefix_length and self._count(schemas(0)) < min_count:
            raise cannot_enforce("uniqueItems", sets[0], "there are fewer values than minItems")
        count = max(prefix_length, 1)
        more = self.builder.add([*self.comma, self.value(schemas(count))])
        rest = self.builder.repeat(more, max(min_count - count, 0), max_count - count)
        for index in reversed(range(1, count)):
            ending: Alternatives = [[]] if index >= min_count else []
            item = [*self.comma, self.value(schemas(index)), rest]
            rest = self.builder.add(*ending, *([item] if index < max_count else []))
        content = (
            self.builder.add([self.value(schemas(0)), rest])
            if max(min_count, 1) <= max_count
            else self.builder.add()
        )
        empty = min_count == 0
        return self._enclose("array", content, conjunction, empty=empty, distinct=bool(sets))

    def _count(self, nodes: list[Schema]) -> float:
        """Return an upper bound on the number of values that satisfy all of `nodes`."""
        total = 0.0
        for each in self.document.expand(nodes):
            if (values := self.document.enum_values(each)) is not None:
                total += len(values)
                continue
            low = max(each.values("minimum") + each.values("exclusiveMinimum"), default=-math.inf)
            high = min(each.values("maximum") + each.values("exclusiveMaximum"), default=math.inf)
            sizes = {"null": 1, "boolean": 2, "integer": min(high, 1e99) - max(low, -1e99) + 1}
            total += sum(max(sizes.get(kind, math.inf), 0) for kind in each.generated_types())
        return total
