"""Translates a JSON schema into a grammar whose every text satisfies it, or refuses it.

The grammar may yield less than the schema allows, never more. docs/structured-output.md lists
each narrowing.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from ..ebnf import Rule, Rules, Symbol, quoted
from ..regex import patterns as p
from ..regex.converter import Speller
from ..regex.parser import any_match, whole_match
from .document import Case, Document, Node, cannot_enforce
from .one_of import exclude_rivals
from .scalars import Scalars, blaming, size_limits, string_pattern, why_empty

WHITESPACE = r" ?|\n[ \t]{0,16}"
_UNSUPPORTED = {
    "any": ("not", "then", "else"),
    "array": ("contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}


def schema_to_ebnf(schema: Any) -> str:
    return _Translator(Document(schema)).translate()


def _constant(value: Any) -> str:
    return quoted(json.dumps(value, ensure_ascii=False))


def _refuse_unsupported(case: Case, kind: str) -> None:
    for node in case.nodes:
        for keyword in _UNSUPPORTED.get(kind, ()):
            if keyword in node.schema:
                raise cannot_enforce("if" if keyword in ("then", "else") else keyword, node.path)


class _Translator:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.rules = Rules()
        self.scalars = Scalars(self.rules)
        self.space = Speller(self.rules, in_json=False).rule(whole_match(WHITESPACE))
        self.comma: list[Symbol] = [quoted(","), self.space]
        self.colon = self.rules.add([quoted(":")], [quoted(": ")])
        self._values: dict[tuple[str, ...], Rule] = {}
        self._unwritten: list[tuple[Rule, list[Node]]] = []

    def translate(self) -> str:
        root = self.value([self.document.root])
        for rule, nodes in self._unwritten:  # grows as it goes
            for case in self.document.cases(nodes):
                rule.options += self._options(case)
        return self.rules.to_ebnf(root)

    def value(self, nodes: list[Node]) -> Rule:
        """A value that satisfies all of `nodes`. It is written later, so schemas may recurse."""
        if (key := tuple(dict.fromkeys(node.path for node in nodes))) not in self._values:
            self._values[key] = self.rules.add()
            if nodes:
                keywords = nodes[-1].schema if isinstance(nodes[-1].schema, dict) else ["false"]
                named = ", ".join(list(keywords)[:8])
                self._values[key].why_empty = f"no finite value satisfies {named} at {key[-1]}"
            self._unwritten.append((self._values[key], nodes))
        return self._values[key]

    def _options(self, case: Case) -> list[Sequence[Symbol]]:
        if (values := self.document.listed_values(case)) is not None:
            return [[_constant(value)] for value in values]
        _refuse_unsupported(case, "any")
        options: list[Sequence[Symbol]] = []
        for kind in case.generated_types():
            if kind in ("boolean", "null"):
                values = [True, False] if kind == "boolean" else [None]
                options += [[_constant(v)] for v in values if self.document.allows(case.nodes, v)]
                continue
            _refuse_unsupported(case, kind)
            narrowed = exclude_rivals(self.document, case, kind)
            if kind == "object":
                options.append([self._object(narrowed)])
            elif kind == "array":
                options.append([self._array(narrowed)])
            elif kind == "string":
                options.append([self.scalars.string(narrowed)])
            else:
                options.append([self.scalars.number(narrowed, kind)])
        return options

    def _enclose(self, brackets: str, content: Rule, case: Case, *, may_be_empty: bool) -> Rule:
        options: list[Sequence[Symbol]] = [[quoted(brackets)]] if may_be_empty else []
        options.append([quoted(brackets[0]), self.space, content, self.space, quoted(brackets[1])])
        kind = "array" if brackets == "[]" else "object"
        return self.rules.add(*options, why_empty=why_empty(case, kind))

    def _array(self, case: Case) -> Rule:
        least, most = size_limits(case, "Items")
        layouts = [self._item_layout(node) for node in case.nodes]
        fixed = max((len(first) for first, _ in layouts), default=0)
        if fixed and not any(others for _, others in layouts):
            most = min(most, max(fixed, least))
        for node in case.nodes:
            if node.schema.get("uniqueItems") and most > 1:
                raise cannot_enforce("uniqueItems", node.path)

        def item(index: int) -> Rule:
            return self.value(
                [n for first, others in layouts for n in first[index : index + 1] or others]
            )

        count = max(fixed, 1)
        more = self.rules.add([*self.comma, item(count)])
        rest = self.rules.repeat(more, max(least - count, 0), most - count)
        for index in reversed(range(1, count)):
            ending: list[Sequence[Symbol]] = [[]] if index >= least else []
            going_on = [[*self.comma, item(index), rest]] if index < most else []
            rest = self.rules.add(*ending, *going_on)
        content = self.rules.add([item(0), rest]) if max(least, 1) <= most else self.rules.add()
        return self._enclose("[]", content, case, may_be_empty=least == 0)

    def _item_layout(self, node: Node) -> tuple[list[Node], list[Node]]:
        """The schemas of the leading items, and that of the others if there is one."""
        if isinstance(node.schema.get("items"), list):
            return node.children("items"), node.optional("additionalItems")
        first = node.children("prefixItems") if self.document.has_prefix_items else []
        return first, node.optional("items")

    def _object(self, case: Case) -> Rule:
        """The named properties in their order, then any others."""
        least, most = size_limits(case, "Properties")
        required = set(case.names("required"))
        names = list(dict.fromkeys(case.names("properties") + case.names("required")))
        other = self._other_member(case, names)
        if least > len(names) + 1 and other.options:  # a grammar cannot keep two keys distinct
            raise cannot_enforce("minProperties", case.path, "it needs several unnamed properties")
        # A rule for each count of members so far, as far as counts make a difference.
        top = int(min(len(names), max(least, 1) if most == math.inf else most))
        more = self.rules.add([*self.comma, other])
        rests = [
            self.rules.add([other, self.rules.repeat(more, 0, most - 1)])
            if least <= 1 <= most
            else self.rules.add()
        ]
        rests += [
            self.rules.repeat(more, max(least - n, 0), most - n)
            if least - n <= 1
            else self.rules.add()
            for n in range(1, top + 1)
        ]
        for name in reversed(names):
            member = [_constant(name), self.colon, self.value(case.property_schemas(name))]
            permitted = self.document.allows(case.subschemas("propertyNames"), name)
            later, rests = rests, []
            for count in range(top + 1):
                options: list[Sequence[Symbol]] = [] if name in required else [[later[count]]]
                if permitted and count < most:
                    options.append(
                        [*(self.comma if count else []), *member, later[min(count + 1, top)]]
                    )
                rests.append(self.rules.add(*options))
        return self._enclose("{}", rests[0], case, may_be_empty=not (least or required))

    def _other_member(self, case: Case, names: list[str]) -> Rule:
        """A property that is not named. Beside named ones, only where the schema invites them."""
        regexes, member = case.names("patternProperties"), self.rules.add()
        invited = case.values("additionalProperties") or not case.names("properties")
        for regex in [*regexes, None] if invited else regexes:
            nodes = [
                schema
                for node in case.nodes
                for schema in (
                    [node.child("patternProperties", regex)]
                    if regex is not None and regex in node.schema.get("patternProperties", ())
                    else node.optional("additionalProperties")
                )
            ]
            if any(node.schema is False for node in nodes):
                continue
            with blaming(case, "object"):
                taken = [any_match(each, superset=True) for each in regexes if each != regex]
                free = p.complement(p.either(*taken, *map(p.literal, names)))
                pattern = free if regex is None else p.both(free, any_match(regex))
            keys = self._keys(case, pattern)
            member.options += [[key, self.colon, self.value(nodes)] for key in keys]
        return member

    def _keys(self, case: Case, pattern: p.Pattern) -> list[Rule]:
        keys = []
        for each in self.document.cases(case.subschemas("propertyNames")):
            values = self.document.listed_values(each)
            if values is None:
                _refuse_unsupported(each, "any")
                if "string" not in each.possible_types():
                    continue
                exclude_rivals(self.document, each, "string")
            with blaming(case, "object"):
                if values is None:
                    both = p.both(pattern, string_pattern(each))
                    keys.append(self.scalars.text(both, *size_limits(each, "Length")))
                else:
                    listed = p.either(*(p.literal(v) for v in values if isinstance(v, str)))
                    keys.append(self.scalars.text(p.both(pattern, listed)))
        return keys
