"""Checks a JSON schema, resolves its `$ref`s, and expands it to disjunctive normal form.

A schema becomes a list of `Conjunction`s, one for each way to choose among its `anyOf` and `oneOf`
branches.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

import jsonschema
from jsonschema import validators
from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from ...constraints import GrammarError

MAX_CONJUNCTIONS = 1000
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}


class Node(NamedTuple):
    """A subschema and its place in the document."""

    schema: Any  # a dict or a boolean
    path: str  # its JSON pointer from the root, which also identifies the node

    def child(self, *keys: str | int) -> "Node":
        schema = self.schema
        for key in keys:
            schema = schema[key]
        return Node(schema, self.path + pointer(keys))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, i) for i in range(len(self.schema.get(keyword, ())))]

    def property_schemas(self, name: str) -> list["Node"]:
        """Return the subschemas that apply to the value of the property `name`."""
        found = (
            [self.child("properties", name)] if name in self.schema.get("properties", ()) else []
        )
        patterns = self.schema.get("patternProperties", ())
        found += [self.child("patternProperties", p) for p in patterns if re.search(p, name)]
        return found or self.optional("additionalProperties")

    def optional(self, keyword: str) -> list["Node"]:
        """Return the subschema under `keyword` as a list of one, or an empty list."""
        return [self.child(keyword)] if keyword in self.schema else []


def pointer(keys: Sequence[str | int]) -> str:
    """Return the JSON pointer for a path of keys, without the leading `#`."""
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def cannot_enforce(keyword: str, path: str, why: object = "it is not supported") -> GrammarError:
    return GrammarError(f"cannot enforce {keyword} at {path}: {why}")


@dataclass(frozen=True)
class Conjunction:
    """Subschemas that all apply to one value, with every `anyOf` and `oneOf` branch chosen."""

    nodes: tuple[Node, ...] = ()  # each schema is a dict; boolean schemas are resolved already
    excluded: tuple[Node, ...] = ()  # the oneOf branches not chosen, which must not match

    @property
    def path(self) -> str:
        return self.nodes[-1].path if self.nodes else "#"

    def values(self, keyword: str) -> list[Any]:
        return [node.schema[keyword] for node in self.nodes if keyword in node.schema]

    def enums(self) -> list[list[Any]]:
        """Return the permitted values of each `const` and `enum` keyword."""
        return [[value] for value in self.values("const")] + self.values("enum")

    def subschemas(self, keyword: str) -> list[Node]:
        return [child for node in self.nodes for child in node.optional(keyword)]

    def property_schemas(self, name: str) -> list[Node]:
        return [schema for node in self.nodes for schema in node.property_schemas(name)]

    def names(self, keyword: str) -> list[str]:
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

    def generated_types(self) -> list[str]:
        """Return the types to generate, with `integer` left out where `number` covers it.

        Without a `type` keyword, the other keywords imply them: `{"minimum": 3}` yields numbers.
        """
        types = self.possible_types()
        if not self.values("type"):
            used = {keyword for node in self.nodes for keyword in node.schema}
            types = [
                kind for kind, keywords in KEYWORDS_BY_TYPE.items() if keywords & used
            ] or types
        return [kind for kind in types if kind != "integer" or "number" not in types]


def validator_for(schema: Any) -> Any:
    """Return a validator for the schema's draft. Its empty registry never fetches a `$ref`."""
    known = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    default = jsonschema.Draft202012Validator
    kind = validators.validator_for(schema, default) if known else default
    return kind(schema, registry=Registry())


class Document:
    """A schema that is valid in its draft, and whose `$ref`s all point into itself."""

    def __init__(self, schema: Any) -> None:
        self.root = Node(schema, "#")
        self._validator = validator_for(schema)
        if isinstance(self._validator, jsonschema.Draft3Validator):
            raise cannot_enforce("$schema", "#", "draft 3 is not supported")
        self.has_prefix_items = isinstance(self._validator, jsonschema.Draft202012Validator)
        self._ignores_ref_siblings = "draft-0" in self._validator.META_SCHEMA["$schema"]
        self._dialect = specification_with(self._validator.META_SCHEMA["$schema"], DRAFT202012)
        self._checked: set[int] = set()
        self._check(self.root)

    def is_valid(self, nodes: Sequence[Node], value: Any) -> bool:
        return all(self._validator.evolve(schema=node.schema).is_valid(value) for node in nodes)

    def enum_values(self, conjunction: Conjunction) -> list[Any] | None:
        """Return the `enum` or `const` values that jsonschema finds valid for every node.

        The result is None if the conjunction has neither keyword.
        """
        if not (enums := conjunction.enums()):
            return None
        return [value for value in enums[0] if self.is_valid(conjunction.nodes, value)]

    def expand(self, nodes: Sequence[Node]) -> list[Conjunction]:
        """Return the conjunctions whose union is the values that satisfy all of `nodes`."""
        expansions = self._expand([(node, ()) for node in nodes], Conjunction())
        found = list(islice(expansions, MAX_CONJUNCTIONS + 1))
        if len(found) > MAX_CONJUNCTIONS:
            why = f"the alternatives multiply to more than {MAX_CONJUNCTIONS:,}"
            raise cannot_enforce("anyOf or oneOf", nodes[0].path, why)
        return found

    def _expand(
        self, todo: list[tuple[Node, tuple[str, ...]]], conjunction: Conjunction
    ) -> Iterator[Conjunction]:
        """Yield each way to extend `conjunction` with all the nodes in `todo`.

        Each node comes with the paths of its ancestors that apply to the same value. A node among
        its own ancestors is a `$ref` cycle that consumes no input.
        """
        if not todo:
            yield conjunction
            return
        (node, ancestors), *later = todo
        if node.path in ancestors:
            raise cannot_enforce("$ref", ancestors[-1], "it leads back to itself")
        if node.schema is False or (
            node.schema is not True and node.schema.get("not") in ({}, True)
        ):
            return
        if node.schema is True or any(node.path == seen.path for seen in conjunction.nodes):
            yield from self._expand(later, conjunction)
            return
        if self._ignores_ref_siblings and "$ref" in node.schema:
            target = self._target(node), (*ancestors, node.path)
            yield from self._expand([target, *later], conjunction)
            return
        inner = node.children("allOf") + ([self._target(node)] if "$ref" in node.schema else [])
        one_of = node.children("oneOf")
        for any_of_branch in [[branch] for branch in node.children("anyOf")] or [[]]:
            for index in range(max(1, len(one_of))):
                chosen = inner + any_of_branch + one_of[index : index + 1]
                excluded = (*conjunction.excluded, *one_of[:index], *one_of[index + 1 :])
                first = [(each, (*ancestors, node.path)) for each in chosen]
                extended = Conjunction((*conjunction.nodes, node), excluded)
                yield from self._expand(first + later, extended)

    def _target(self, node: Node) -> Node:
        reference, target = node.schema["$ref"], self.root
        try:
            for part in unquote(reference).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                target = target.child(int(key) if isinstance(target.schema, list) else key)
        except (LookupError, TypeError, ValueError):
            raise cannot_enforce("$ref", node.path, f"{reference[:200]!r} is not there") from None
        self._check(target)  # the root's check skips anything under an unknown keyword
        return target

    def _check(self, node: Node) -> None:
        if id(node.schema) in self._checked:
            return
        try:
            self._validator.check_schema(node.schema)
        except jsonschema.SchemaError as error:
            where = node.path + pointer(error.absolute_path)
            why = error.message[:200]
            bad_regex = (error.validator, error.validator_value) == ("format", "regex")
            if bad_regex and len(error.message) <= 200:  # a longer one stays cut short
                why = f"{error.instance!r} is not a regex in Python's dialect"
            raise GrammarError(f"the schema is not valid at {where}: {why}") from None
        self._check_references(node)

    def _check_references(self, node: Node, under_nested_id: bool = False) -> None:
        self._checked.add(id(node.schema))
        if not isinstance(node.schema, dict):
            return
        under_nested_id |= node.path != "#" and self._dialect.id_of(node.schema) is not None
        if (reference := node.schema.get("$ref")) is not None:
            if not re.match(r"#(/|$)", str(reference)):
                why = f"{str(reference)[:200]!r} is not a pointer into this schema, like #/$defs/a"
                raise cannot_enforce("$ref", node.path, why)
            if under_nested_id:
                raise cannot_enforce("$ref", node.path, "it lies under a nested $id")
        for keyword in node.schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise cannot_enforce(keyword, node.path)
        subschemas = {id(inner) for inner in self._dialect.subresources_of(node.schema)}
        for keyword, value in node.schema.items():
            keys = (
                value
                if isinstance(value, dict)
                else range(len(value))
                if isinstance(value, list)
                else ()
            )
            inner = (
                [node.child(keyword)]
                if id(value) in subschemas
                else [node.child(keyword, k) for k in keys]
            )
            for child in inner:
                if id(child.schema) in subschemas:
                    self._check_references(child, under_nested_id)
