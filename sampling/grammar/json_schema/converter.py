"""Converts a JSON schema to a grammar that generates only valid instances, or refuses it.

The grammar may accept less than the schema allows, but never more. docs/structured-output.md lists
each such restriction.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from ..ebnf import GrammarBuilder, Rule, Symbol, quoted
from ..regex import patterns as p
from ..regex.converter import PatternConverter
from ..regex.parser import fullmatch_pattern, search_pattern
from .document import Conjunction, Document, Node, cannot_enforce
from .one_of import make_disjoint
from .scalars import ScalarConverter, empty_reason, keyword_errors, size_limits, string_pattern

WHITESPACE = r" ?|\n[ \t]{0,16}"
_UNSUPPORTED = {
    "any": ("not", "then", "else"),
    "array": ("contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}


def schema_to_ebnf(schema: Any) -> str:
    return _SchemaConverter(Document(schema)).convert()


def _constant(value: Any) -> str:
    return quoted(json.dumps(value, ensure_ascii=False))


def _refuse_unsupported(conjunction: Conjunction, kind: str) -> None:
    for node in conjunction.nodes:
        for keyword in _UNSUPPORTED.get(kind, ()):
            if keyword in node.schema:
                raise cannot_enforce("if" if keyword in ("then", "else") else keyword, node.path)


class _SchemaConverter:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.builder = GrammarBuilder()
        self.scalars = ScalarConverter(self.builder)
        whitespace = fullmatch_pattern(WHITESPACE)
        self.space = PatternConverter(self.builder, in_json=False).rule(whitespace)
        self.comma: list[Symbol] = [quoted(","), self.space]
        self.colon = self.builder.add([quoted(":")], [quoted(": ")])
        self._values: dict[tuple[str, ...], Rule] = {}
        self._pending: list[tuple[Rule, list[Node]]] = []

    def convert(self) -> str:
        root = self.value([self.document.root])
        for rule, nodes in self._pending:  # the loop body appends to this list
            for conjunction in self.document.expand(nodes):
                rule.alternatives += self._alternatives(conjunction)
        return self.builder.to_ebnf(root)

    def value(self, nodes: list[Node]) -> Rule:
        """Return the rule for a value that satisfies all of `nodes`.

        The rule starts empty and `convert` fills it in later, which lets a schema refer to itself.
        """
        if (key := tuple(dict.fromkeys(node.path for node in nodes))) not in self._values:
            self._values[key] = self.builder.add()
            if nodes:
                keywords = nodes[-1].schema if isinstance(nodes[-1].schema, dict) else ["false"]
                named = ", ".join(list(keywords)[:8])
                self._values[key].empty_reason = f"no finite value satisfies {named} at {key[-1]}"
            self._pending.append((self._values[key], nodes))
        return self._values[key]

    def _alternatives(self, conjunction: Conjunction) -> list[Sequence[Symbol]]:
        if (values := self.document.enum_values(conjunction)) is not None:
            return [[_constant(value)] for value in values]
        _refuse_unsupported(conjunction, "any")
        alternatives: list[Sequence[Symbol]] = []
        for kind in conjunction.generated_types():
            if kind in ("boolean", "null"):
                values = [True, False] if kind == "boolean" else [None]
                alternatives += [
                    [_constant(v)] for v in values if self.document.is_valid(conjunction.nodes, v)
                ]
                continue
            _refuse_unsupported(conjunction, kind)
            narrowed = make_disjoint(self.document, conjunction, kind)
            if kind == "object":
                alternatives.append([self._object(narrowed)])
            elif kind == "array":
                alternatives.append([self._array(narrowed)])
            elif kind == "string":
                alternatives.append([self.scalars.string(narrowed)])
            else:
                alternatives.append([self.scalars.number(narrowed, kind)])
        return alternatives

    def _enclose(
        self, brackets: str, content: Rule, conjunction: Conjunction, *, may_be_empty: bool
    ) -> Rule:
        alternatives: list[Sequence[Symbol]] = [[quoted(brackets)]] if may_be_empty else []
        alternatives.append(
            [quoted(brackets[0]), self.space, content, self.space, quoted(brackets[1])]
        )
        kind = "array" if brackets == "[]" else "object"
        return self.builder.add(*alternatives, empty_reason=empty_reason(conjunction, kind))

    def _array(self, conjunction: Conjunction) -> Rule:
        min_count, max_count = size_limits(conjunction, "Items")
        layouts = [self._item_schemas(node) for node in conjunction.nodes]
        prefix_length = max((len(first) for first, _ in layouts), default=0)
        if prefix_length and not any(others for _, others in layouts):
            max_count = min(max_count, max(prefix_length, min_count))
        for node in conjunction.nodes:
            if node.schema.get("uniqueItems") and max_count > 1:
                raise cannot_enforce("uniqueItems", node.path)

        def item(index: int) -> Rule:
            return self.value(
                [n for first, others in layouts for n in first[index : index + 1] or others]
            )

        count = max(prefix_length, 1)
        more = self.builder.add([*self.comma, item(count)])
        rest = self.builder.repeat(more, max(min_count - count, 0), max_count - count)
        for index in reversed(range(1, count)):
            ending: list[Sequence[Symbol]] = [[]] if index >= min_count else []
            continuing = [[*self.comma, item(index), rest]] if index < max_count else []
            rest = self.builder.add(*ending, *continuing)
        content = (
            self.builder.add([item(0), rest])
            if max(min_count, 1) <= max_count
            else self.builder.add()
        )
        return self._enclose("[]", content, conjunction, may_be_empty=min_count == 0)

    def _item_schemas(self, node: Node) -> tuple[list[Node], list[Node]]:
        """Return the schemas of the prefix items, and a list of at most one for the rest."""
        if isinstance(node.schema.get("items"), list):
            return node.children("items"), node.optional("additionalItems")
        first = node.children("prefixItems") if self.document.has_prefix_items else []
        return first, node.optional("items")

    def _object(self, conjunction: Conjunction) -> Rule:
        """Return a rule for the declared properties in schema order, then any additional ones."""
        min_count, max_count = size_limits(conjunction, "Properties")
        required = set(conjunction.names("required"))
        names = list(dict.fromkeys(conjunction.names("properties") + conjunction.names("required")))
        additional = self._additional_member(conjunction, names)
        # A grammar cannot keep two additional keys distinct, so only one counts to the minimum.
        if min_count > len(names) + 1 and additional.alternatives:
            raise cannot_enforce(
                "minProperties", conjunction.path, "it needs several unnamed properties"
            )
        # tails[n] matches the rest of the object after n members. Counts above `max_tracked` behave
        # alike and share a rule. The tails are built from the last property back to the first.
        max_tracked = int(
            min(len(names), max(min_count, 1) if max_count == math.inf else max_count)
        )
        more = self.builder.add([*self.comma, additional])
        tails = [
            self.builder.add([additional, self.builder.repeat(more, 0, max_count - 1)])
            if min_count <= 1 <= max_count
            else self.builder.add()
        ]
        tails += [
            self.builder.repeat(more, max(min_count - n, 0), max_count - n)
            if min_count - n <= 1
            else self.builder.add()
            for n in range(1, max_tracked + 1)
        ]
        for name in reversed(names):
            member = [_constant(name), self.colon, self.value(conjunction.property_schemas(name))]
            permitted = self.document.is_valid(conjunction.subschemas("propertyNames"), name)
            later, tails = tails, []
            for count in range(max_tracked + 1):
                alternatives: list[Sequence[Symbol]] = [] if name in required else [[later[count]]]
                if permitted and count < max_count:
                    tail = later[min(count + 1, max_tracked)]
                    alternatives.append([*(self.comma if count else []), *member, tail])
                tails.append(self.builder.add(*alternatives))
        return self._enclose("{}", tails[0], conjunction, may_be_empty=not (min_count or required))

    def _additional_member(self, conjunction: Conjunction, names: list[str]) -> Rule:
        """Return a rule for one `key: value` pair whose key is not in `names`.

        If the schema declares `properties`, such pairs are generated only where it also has
        `additionalProperties` or `patternProperties`.
        """
        regexes, member = conjunction.names("patternProperties"), self.builder.add()
        declared = conjunction.names("properties")
        allow_unmatched = conjunction.values("additionalProperties") or not declared
        for regex in [*regexes, None] if allow_unmatched else regexes:
            nodes = [
                schema
                for node in conjunction.nodes
                for schema in (
                    [node.child("patternProperties", regex)]
                    if regex is not None and regex in node.schema.get("patternProperties", ())
                    else node.optional("additionalProperties")
                )
            ]
            if any(node.schema is False for node in nodes):
                continue
            with keyword_errors(conjunction, "object"):
                taken = [search_pattern(each, superset=True) for each in regexes if each != regex]
                free = p.complement(p.union(*taken, *map(p.literal, names)))
                pattern = free if regex is None else p.intersection(free, search_pattern(regex))
            keys = self._keys(conjunction, pattern)
            member.alternatives += [[key, self.colon, self.value(nodes)] for key in keys]
        return member

    def _keys(self, conjunction: Conjunction, pattern: p.Pattern) -> list[Rule]:
        """Return rules for the keys that match `pattern` and satisfy `propertyNames`."""
        keys = []
        for each in self.document.expand(conjunction.subschemas("propertyNames")):
            values = self.document.enum_values(each)
            if values is None:
                _refuse_unsupported(each, "any")
                if "string" not in each.possible_types():
                    continue
                make_disjoint(self.document, each, "string")
            with keyword_errors(conjunction, "object"):
                if values is None:
                    key = p.intersection(pattern, string_pattern(each))
                    keys.append(self.scalars.text(key, *size_limits(each, "Length")))
                else:
                    listed = p.union(*(p.literal(v) for v in values if isinstance(v, str)))
                    keys.append(self.scalars.text(p.intersection(pattern, listed)))
        return keys
