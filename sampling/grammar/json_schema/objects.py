"""Writes the rules for an object's members, in whatever syntax surrounds them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ebnf import GrammarBuilder, Rule, Symbol
from ..regex import patterns as p
from ..regex.parser import search_pattern
from .document import Conjunction, Document
from .narrowing import string_sets
from .scalars import keyword_errors, size_limits
from .schema import Schema, cannot_enforce


class MemberSyntax(NamedTuple):
    name: Callable[[str], Symbol]  # a declared key
    key: Callable[[p.Pattern, int, float], Rule]  # the keys of a pattern, within two lengths
    member: Callable[[Symbol, list[Schema]], list[Symbol]]  # a key, and a value for the schemas
    separator: list[Symbol]
    distinct_keys: bool = True  # whether the matcher can keep undeclared keys from repeating
    alphabetical: bool = False  # the order of declared keys, in place of the schema's


class Members(NamedTuple):
    rule: Rule  # one member or more
    may_be_empty: bool
    has_unnamed: bool


class ObjectConverter:
    def __init__(self, document: Document, builder: GrammarBuilder, syntax: MemberSyntax) -> None:
        self._document, self._builder, self._syntax = document, builder, syntax

    def members(self, conjunction: Conjunction) -> Members:
        """The declared properties come in the schema's order, and then any additional ones."""
        builder, syntax = self._builder, self._syntax
        min_count, max_count = size_limits(conjunction, "Properties")
        required = set(conjunction.names("required"))
        names = list(dict.fromkeys(conjunction.names("properties") + conjunction.names("required")))
        names = sorted(names, key=str.lower) if syntax.alphabetical else names
        additional = self._additional_member(conjunction, names)
        if (
            min_count > len(required) + 1
            and additional.alternatives
            and not (syntax.distinct_keys and self._has_keys(conjunction, names, min_count))
        ):
            node = next(node for node in conjunction.nodes if "minProperties" in node)
            raise cannot_enforce("minProperties", node, "it needs too many unnamed properties")
        # tails[n] matches the rest of the object after n members. Counts above `max_tracked` behave
        # alike and share a rule. The tails are built from the last property back to the first.
        max_tracked = int(
            min(len(names), max(min_count, 1) if max_count == math.inf else max_count)
        )
        more = builder.add([*syntax.separator, additional])
        tails = [
            builder.add([additional, builder.repeat(more, max(min_count - 1, 0), max_count - 1)])
            if max_count
            else builder.add()
        ]
        tails += [
            builder.repeat(more, max(min_count - n, 0), max_count - n)
            for n in range(1, max_tracked + 1)
        ]
        for name in reversed(names):
            member = syntax.member(syntax.name(name), conjunction.property_schemas(name))
            permitted = self._document.is_valid(conjunction.values("propertyNames"), name)
            later, tails = tails, []
            for count in range(max_tracked + 1):
                alternatives: list[Sequence[Symbol]] = [] if name in required else [[later[count]]]
                if permitted and count < max_count:
                    tail = later[min(count + 1, max_tracked)]
                    alternatives.append([*(syntax.separator if count else []), *member, tail])
                tails.append(builder.add(*alternatives))
        return Members(tails[0], not (min_count or required), bool(additional.alternatives))

    def _has_keys(self, conjunction: Conjunction, names: list[str], count: int) -> bool:
        """Whether `count` keys besides `names` are sure to be permitted."""
        listed = set()
        for each in self._document.expand(conjunction.values("propertyNames")):
            values = self._document.enum_values(each)
            is_open = each.may_have_type("string") and not each.values("pattern")
            if values is None and is_open and size_limits(each, "Length")[1]:
                return not conjunction.values("patternProperties")
            listed |= {value for value in values or () if isinstance(value, str)}
        return len(listed - set(names)) >= count and not conjunction.values("patternProperties")

    def _additional_member(self, conjunction: Conjunction, names: list[str]) -> Rule:
        """Return a rule for one member whose key is not in `names`.

        If the schema has `properties` or `patternProperties`, a key that neither covers is
        generated only where it also has `additionalProperties`.
        """
        regexes, member = conjunction.names("patternProperties"), self._builder.add()
        own = Conjunction(tuple(node for node in conjunction.nodes if not node.implied))
        declared = regexes or own.names("properties")
        allow_unmatched = conjunction.values("additionalProperties") or not declared
        for regex in [*regexes, None] if allow_unmatched else regexes:
            nodes = [
                schema
                for node in conjunction.nodes
                for schema in (
                    [node["patternProperties"][regex]]
                    if regex in node.get("patternProperties", ())
                    else node.optional("additionalProperties")
                )
            ]
            if any(node.is_false for node in nodes):
                continue
            allowed = string_sets(self._document, conjunction.values("propertyNames"))
            with keyword_errors(conjunction, "object"):
                taken = [search_pattern(r.source, superset=True) for r in regexes if r != regex]
                free = p.complement(p.union(*taken, *map(p.literal, names)))
                matching = p.ANYTHING if regex is None else search_pattern(regex.source)
                keys = [
                    self._syntax.key(p.intersection(free, matching, pattern), shortest, longest)
                    for _, pattern, shortest, longest in allowed
                ]
            member.alternatives += [self._syntax.member(key, nodes) for key in keys]
        return member
