"""A JSON schema as cases: lists of subschemas that all apply, with no choice left among them."""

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

from ..spec import GrammarError

MAX_CASES = 1000
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}


class Node(NamedTuple):
    schema: Any  # a dict or a boolean
    path: str  # a JSON pointer, which is also its identity

    def child(self, *keys: str | int) -> "Node":
        schema = self.schema
        for key in keys:
            schema = schema[key]
        return Node(schema, self.path + pointer(keys))

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, i) for i in range(len(self.schema.get(keyword, ())))]

    def property_schemas(self, name: str) -> list["Node"]:
        found = (
            [self.child("properties", name)] if name in self.schema.get("properties", ()) else []
        )
        patterns = self.schema.get("patternProperties", ())
        found += [self.child("patternProperties", p) for p in patterns if re.search(p, name)]
        return found or self.optional("additionalProperties")

    def optional(self, keyword: str) -> list["Node"]:
        return [self.child(keyword)] if keyword in self.schema else []


def pointer(keys: Sequence[str | int]) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def cannot_enforce(keyword: str, path: str, why: object = "it is not supported") -> GrammarError:
    return GrammarError(f"cannot enforce {keyword} at {path}: {why}")


@dataclass(frozen=True)
class Case:
    nodes: tuple[Node, ...] = ()  # all dicts
    rivals: tuple[Node, ...] = ()  # the other branches of each oneOf, which must not match

    @property
    def path(self) -> str:
        return self.nodes[-1].path if self.nodes else "#"

    def values(self, keyword: str) -> list[Any]:
        return [node.schema[keyword] for node in self.nodes if keyword in node.schema]

    def enumerations(self) -> list[list[Any]]:
        """Each `const` and `enum`, as a list of values."""
        return [[value] for value in self.values("const")] + self.values("enum")

    def subschemas(self, keyword: str) -> list[Node]:
        return [child for node in self.nodes for child in node.optional(keyword)]

    def property_schemas(self, name: str) -> list[Node]:
        return [schema for node in self.nodes for schema in node.property_schemas(name)]

    def names(self, keyword: str) -> list[str]:
        return list(dict.fromkeys(name for names in self.values(keyword) for name in names))

    def possible_types(self) -> list[str]:
        """`number` here always comes with `integer`."""
        lists = [[kinds] if isinstance(kinds, str) else kinds for kinds in self.values("type")]
        return [
            kind
            for kind in TYPES
            if all(kind in kinds or (kind == "integer" and "number" in kinds) for kinds in lists)
        ]

    def generated_types(self) -> list[str]:
        """With no `type`, those that the keywords speak of: `{"minimum": 3}` yields numbers."""
        types = self.possible_types()
        if not self.values("type"):
            used = {keyword for node in self.nodes for keyword in node.schema}
            types = [
                kind for kind, keywords in KEYWORDS_BY_TYPE.items() if keywords & used
            ] or types
        return [kind for kind in types if kind != "integer" or "number" not in types]


def validator_for(schema: Any) -> Any:
    """Its registry is empty and retrieves nothing, so no reference is ever fetched."""
    known = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    default = jsonschema.Draft202012Validator
    kind = validators.validator_for(schema, default) if known else default
    return kind(schema, registry=Registry())


class Document:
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

    def allows(self, nodes: Sequence[Node], value: Any) -> bool:
        return all(self._validator.evolve(schema=node.schema).is_valid(value) for node in nodes)

    def listed_values(self, case: Case) -> list[Any] | None:
        """All the values of a case that has `enum` or `const`, judged by the validator itself."""
        lists = case.enumerations()
        return [value for value in lists[0] if self.allows(case.nodes, value)] if lists else None

    def cases(self, nodes: Sequence[Node]) -> list[Case]:
        found = list(islice(self._expand([(node, ()) for node in nodes], Case()), MAX_CASES + 1))
        if len(found) > MAX_CASES:
            why = f"the alternatives multiply to more than {MAX_CASES:,}"
            raise cannot_enforce("anyOf or oneOf", nodes[0].path, why)
        return found

    def _expand(self, todo: list[tuple[Node, tuple[str, ...]]], case: Case) -> Iterator[Case]:
        """Each entry of `todo` has the paths that led to it without entering a value."""
        if not todo:
            yield case
            return
        (node, route), *later = todo
        if node.path in route:
            raise cannot_enforce("$ref", route[-1], "it leads back to itself")
        if node.schema is False or (
            node.schema is not True and node.schema.get("not") in ({}, True)
        ):
            return
        if node.schema is True or any(node.path == seen.path for seen in case.nodes):
            yield from self._expand(later, case)
            return
        if self._ignores_ref_siblings and "$ref" in node.schema:
            yield from self._expand([(self._target(node), (*route, node.path)), *later], case)
            return
        inner = node.children("allOf") + ([self._target(node)] if "$ref" in node.schema else [])
        exclusive = node.children("oneOf")
        for some in [[branch] for branch in node.children("anyOf")] or [[]]:
            for index in range(max(1, len(exclusive))):
                chosen = inner + some + exclusive[index : index + 1]
                rivals = (*case.rivals, *exclusive[:index], *exclusive[index + 1 :])
                first = [(each, (*route, node.path)) for each in chosen]
                yield from self._expand(first + later, Case((*case.nodes, node), rivals))

    def _target(self, node: Node) -> Node:
        reference, target = node.schema["$ref"], self.root
        try:
            for part in unquote(reference).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                target = target.child(int(key) if isinstance(target.schema, list) else key)
        except (LookupError, TypeError, ValueError):
            raise cannot_enforce("$ref", node.path, f"{reference[:200]!r} is not there") from None
        self._check(target)  # it may lie under a key that the dialect does not know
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

    def _check_references(self, node: Node, rebased: bool = False) -> None:
        self._checked.add(id(node.schema))
        if not isinstance(node.schema, dict):
            return
        rebased |= node.path != "#" and self._dialect.id_of(node.schema) is not None
        if (reference := node.schema.get("$ref")) is not None:
            if not re.match(r"#(/|$)", str(reference)):
                why = f"{str(reference)[:200]!r} is not a pointer into this schema, like #/$defs/a"
                raise cannot_enforce("$ref", node.path, why)
            if rebased:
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
                    self._check_references(child, rebased)
