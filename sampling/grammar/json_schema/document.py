"""Validates values against a schema, and expands the schema to disjunctive normal form.

A schema becomes a list of `Conjunction`s, one for each way to choose among its `anyOf` and `oneOf`
branches and its dependencies.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice, product
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry, Resource

from .keywords import KEYWORDS_BY_TYPE, TYPES
from .reader import Reader
from .schema import FALSE, TRUE, Schema, cannot_enforce

MAX_CONJUNCTIONS = 1000
_BRANCHING = ("anyOf", "oneOf", "dependentSchemas")
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_TYPE_NAMES |= {int: "integer", float: "integer"}  # "integer" stands for any number here


@dataclass(frozen=True)
class Conjunction:
    """Subschemas that all apply to one value, with every branch chosen."""

    nodes: tuple[Schema, ...] = ()
    # The oneOf branches not chosen, which must not match. Each comes after the schema that has it.
    excluded: tuple[tuple[Schema, Schema], ...] = ()
    # Pairs of a node and one that it applies to the same value, as through `allOf` or `$ref`.
    applied: frozenset[tuple[Schema, Schema]] = frozenset()

    @property
    def path(self) -> str:
        return self.nodes[-1].path if self.nodes else "#"

    def narrowed(self, keywords: dict[str, Any]) -> "Conjunction":
        return replace(self, nodes=(*self.nodes, Schema(keywords, self.path, implied=True)))

    def values(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def enums(self) -> list[list[Any]]:
        """Return the permitted values of each `const` and `enum` keyword."""
        return [[value] for value in self.values("const")] + self.values("enum")

    def property_schemas(self, name: str) -> list[Schema]:
        """Return the subschemas that apply to the value of the property `name`."""
        found = []
        for node in self.nodes:
            own = [node["properties"][name]] if name in node.get("properties", ()) else []
            own += [s for p, s in node.get("patternProperties", {}).items() if re.search(p, name)]
            found += own or node.optional("additionalProperties")
        return found

    def names(self, keyword: str) -> list[Any]:
        """Return the distinct names under a keyword such as `required`, in the schema's order."""
        return list(dict.fromkeys(name for names in self.values(keyword) for name in names))

    def possible_types(self) -> list[str]:
        """Return the types that every `type` keyword allows. `number` implies `integer`."""
        lists = [[kinds] if isinstance(kinds, str) else kinds for kinds in self.values("type")]
        return [
            kind
            for kind in TYPES
            if all(kind in kinds or (kind == "integer" and "number" in kinds) for kinds in lists)
        ]

    def may_have_type(self, kind: str) -> bool:
        kind = "integer" if kind == "number" else kind
        return kind in self.possible_types() and all(
            any(_TYPE_NAMES[type(value)] == kind for value in values) for values in self.enums()
        )

    def generated_types(self) -> list[str]:
        """Return the types to generate, with `integer` left out where `number` covers it.

        Without a `type` keyword, the other keywords imply them: `{"minimum": 3}` yields numbers.
        """
        types = self.possible_types()
        if not self.values("type"):
            used = {keyword for node in self.nodes for keyword in node}
            types = [
                kind for kind, keywords in KEYWORDS_BY_TYPE.items() if keywords & used
            ] or types
        return [kind for kind in types if kind != "integer" or "number" not in types]

    def with_unevaluated(self) -> "Conjunction":
        """Spell out `unevaluatedProperties` and `unevaluatedItems` in the plainer keywords.

        A branch that matches without being chosen is not counted, which only narrows the result.
        """
        result = self
        for node in self.nodes:
            if not node.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
                continue
            inner = Conjunction(tuple(n for n in self.nodes if (node, n) in self.applied))
            scope = Conjunction((node, *inner.nodes))
            if "unevaluatedProperties" in node and not (
                scope.values("additionalProperties") or inner.values("unevaluatedProperties")
            ):
                named = ("properties", "patternProperties")
                evaluated = {key: dict.fromkeys(scope.names(key), TRUE) for key in named}
                others = {"additionalProperties": node["unevaluatedProperties"]}
                result = result.narrowed(evaluated | others)
            if "unevaluatedItems" in node and not (
                scope.values("items") or inner.values("unevaluatedItems")
            ):
                first = [TRUE] * max(map(len, scope.values("prefixItems")), default=0)
                result = result.narrowed({"prefixItems": first, "items": node["unevaluatedItems"]})
        return result


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """jsonschema divides in binary, where 0.07 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"it is not a multiple of {step}")


_Validator = validators.extend(Draft202012Validator, {"multipleOf": _multiple_of})


class Document:
    """A checked schema. Its `$ref`s all point into itself, and nothing is ever fetched."""

    def __init__(self, schema: Any, dropped: list[str] | None = None) -> None:
        reader = Reader(schema, dropped)
        self.root, self._targets = reader.root, reader.targets
        resources = [(uri, Resource.opaque(target)) for uri, target in self._targets.items()]
        self._validator = _Validator(self.root, registry=Registry().with_resources(resources))

    def is_valid(self, nodes: Sequence[Schema], value: Any) -> bool:
        return all(self._validator.evolve(schema=node).is_valid(value) for node in nodes)

    def failed_keyword(self, value: Any) -> str | None:
        """Return the path of a keyword that `value` does not satisfy, if there is one."""
        error: Any = best_match(self._validator.iter_errors(value))
        return error and f"{error.schema.path}/{error.validator}"

    def enum_values(self, conjunction: Conjunction) -> list[Any] | None:
        """Return the `enum` or `const` values that jsonschema finds valid for every node.

        The result is None if the conjunction has neither keyword.
        """
        if not (enums := conjunction.enums()):
            return None
        return [value for value in enums[0] if self.is_valid(conjunction.nodes, value)]

    def expand(self, nodes: Sequence[Schema]) -> list[Conjunction]:
        """Return the conjunctions whose union is the values that satisfy all of `nodes`."""
        expansions = self._expand([(node, ()) for node in nodes], Conjunction())
        found = list(islice(expansions, MAX_CONJUNCTIONS + 1))
        if len(found) > MAX_CONJUNCTIONS:
            branching = [(n, key) for n in found[0].nodes for key in _BRANCHING if key in n]
            node, keyword = max(branching, key=lambda each: len(each[0][each[1]]))
            why = f"the alternatives multiply to more than {MAX_CONJUNCTIONS:,}"
            raise cannot_enforce(keyword, node, why)
        return found

    def _expand(
        self, todo: list[tuple[Schema, tuple[Schema, ...]]], conjunction: Conjunction
    ) -> Iterator[Conjunction]:
        """Yield each way to extend `conjunction` with all the nodes in `todo`.

        Each node comes with its ancestors that apply to the same value. A node among its own
        ancestors is a `$ref` cycle that consumes no input.
        """
        if not todo:
            yield conjunction
            return
        (node, ancestors), *later = todo
        if node in ancestors:
            last = next(each for each in reversed(ancestors) if "$ref" in each)
            raise cannot_enforce("$ref", last, "it leads back to itself")
        if node.is_false:
            return
        applied = conjunction.applied | {(outer, node) for outer in ancestors}
        if node in conjunction.nodes:
            yield from self._expand(later, replace(conjunction, applied=applied))
            return
        inner = node.get("allOf", []) + ([self._targets[node["$ref"]]] if "$ref" in node else [])
        choices = [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
        choices += [_dependency(node, name) for name in node.get("dependentSchemas", ())]
        for chosen in product(*choices):
            others = [(node, each) for each in node.get("oneOf", ()) if each not in chosen]
            first = [(each, (*ancestors, node)) for each in [*inner, *chosen]]
            excluded = (*conjunction.excluded, *others)
            extended = Conjunction((*conjunction.nodes, node), excluded, applied)
            yield from self._expand(first + later, extended)


def _dependency(node: Schema, name: str) -> list[Schema]:
    """Return the two cases of a dependency: the property is absent, or its schema applies.

    Only an object has properties, so the schema evaluates no item of an array.
    """
    absent = {"properties": {name: FALSE}}
    present = {"type": "object", "required": [name], "allOf": [node["dependentSchemas"][name]]}
    return [Schema(keywords, node.path, implied=True) for keywords in (absent, present)]
