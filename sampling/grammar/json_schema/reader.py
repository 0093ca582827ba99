"""Reads a user's schema, of any draft or OpenAPI's dialect, into `Schema`s.

It checks each keyword, respells older ones, and links each `$ref`. What comes out has one meaning,
to the converter and to jsonschema alike.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from ...constraints import GrammarError
from ..regex.dialect import RegexError, compile_regex
from .formats import DRAFT_7_FORMATS
from .keywords import DEFINITIONS, KEYWORDS_BY_TYPE, ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, SHAPES
from .schema import Schema, cannot_enforce, keys_of, pointer


class Regex(str):
    """A pattern as the Python regex of the same meaning, since jsonschema matches with `re`."""

    source: str

    @classmethod
    def of(cls, source: str) -> "Regex":
        regex = cls(compile_regex(source, javascript=True).pattern)
        regex.source = source
        return regex


class _Place(NamedTuple):
    value: Any
    path: str
    base: str  # the URI that references here are relative to
    outer: "_Place | None" = None

    def child(self, key: str | int) -> "_Place":
        return _Place(self.value[key], self.path + pointer([key]), self.base, self)


class Reader:
    """With a list for `dropped`, a faulty keyword's path goes there instead of raising an error."""

    def __init__(self, document: Any, dropped: list[str] | None = None) -> None:
        draft = str(document.get("$schema")) if isinstance(document, dict) else ""
        self._is_old = any(f"json-schema.org/draft-0{n}" in draft for n in "467")
        self._formats = DRAFT_7_FORMATS if "draft-07" in draft else {}
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._may_be_pydantics = draft == "None"  # Zod names its draft, and Pydantic does not
        self._dropped = dropped
        self._read: dict[str, Schema] = {}  # by path
        top = _Place(document, "#", "")
        self._named = {"": top}  # by URI, and by URI#anchor
        self._references: list[tuple[Schema, _Place]] = []
        self.targets: dict[str, Schema] = {}  # by the URI that has replaced a `$ref`'s own
        self.root = self._schema(top)
        if "json-schema.org/draft-03" in draft:
            self._fault(cannot_enforce("$schema", self.root, "draft 3 is not read"), "#/$schema")
        for schema, place in self._references:  # reading a target may append to this list
            self._link(schema, place)

    def _fault(self, error: GrammarError, path: str) -> None:
        if self._dropped is None:
            raise error from None
        self._dropped.append(path)

    def _malformed(self, place: _Place, expected: str) -> None:
        found = json.dumps(place.value, ensure_ascii=False)[:80]
        why = f"the schema is not valid at {place.path}: it must be {expected}, not {found}"
        self._fault(GrammarError(why), place.path)

    def _schema(self, place: _Place) -> Schema:
        if place.path in self._read:
            return self._read[place.path]
        schema = self._read[place.path] = Schema({}, place.path)
        if place.value is False:
            schema["not"] = Schema({}, place.path)
        elif isinstance(place.value, dict):
            self._fill(schema, place)
        elif place.value is not True:
            self._malformed(place, "a schema (an object or a boolean)")
        return schema

    def _fill(self, schema: Schema, place: _Place) -> None:
        given = {k: v for k, v in place.value.items() if v is not None or k == "const"}
        if self._is_old and "$ref" in given:  # these drafts ignore what stands beside a reference
            given = {k: given[k] for k in ("$ref", "nullable", *DEFINITIONS) if k in given}
        place = self._register(place, given)
        for keyword, value in given.items():
            inner = place.child(keyword)
            if keyword in DEFINITIONS and isinstance(value, dict):
                for name in value:
                    self._schema(inner.child(name))
            elif keyword in SHAPES and not SHAPES[keyword][1](value):
                self._malformed(inner, SHAPES[keyword][0])
            elif keyword in SHAPES:
                try:
                    schema[keyword] = self._value(keyword, inner)
                except RegexError as error:
                    self._fault(cannot_enforce(keyword, schema, error), inner.path)
        if "patternProperties" in given and "patternProperties" not in schema:
            schema.pop("additionalProperties", None)  # it would now apply to the matching keys
        self._respell(schema, given)
        if self._may_be_pydantics and _is_limited_decimal(branches := schema.get("anyOf", ())):
            branches[1]["contentSchema"] = branches[0]
        if schema.pop("nullable", False):
            # Zod does not add null to the `enum` of a nullable type, so null is a branch apart.
            others = Schema(schema, schema.path)
            schema.clear()
            schema["anyOf"] = [others, Schema({"type": "null"}, schema.path)]
            schema = others
        if "$ref" in schema:
            self._references.append((schema, place))
        for keyword in schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            self._fault(cannot_enforce(keyword, schema), place.child(keyword).path)
            del schema[keyword]

    def _value(self, keyword: str, place: _Place) -> Any:
        value = place.value
        if keyword in SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
            return [self._schema(place.child(index)) for index in range(len(value))]
        if keyword in ONE_SCHEMA:
            return self._schema(place)
        if keyword == "patternProperties":
            found: dict[Regex, Schema] = {}
            for source in value:  # two spellings of one regex must stay two keys
                regex = Regex.of(source)
                while regex in found:
                    regex = Regex.of(regex.source + "(?:)")
                found[regex] = self._schema(place.child(source))
            return found
        if keyword in SCHEMA_MAPS:
            return {
                name: Schema({"required": inner}, place.path)
                if keyword == "dependencies"
                and isinstance(inner, list)
                and SHAPES["required"][1](inner)
                else self._schema(place.child(name))
                for name, inner in value.items()
            }
        return Regex.of(value) if keyword == "pattern" else value

    def _respell(self, schema: Schema, given: dict[str, Any]) -> None:
        """Replace the spellings of older drafts with those of 2020-12."""
        others = schema.pop("additionalItems", None)
        if isinstance(schema.get("items"), list):
            schema["prefixItems"] = schema.pop("items")
            schema |= {} if others is None else {"items": others}
        elif self._is_old and "items" in schema:
            schema.pop("prefixItems", None)  # `items` covers every item in these drafts
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            is_flag = isinstance(schema.get(exclusive), bool)
            if is_flag and schema.pop(exclusive) and bound in schema:
                schema[exclusive] = schema.pop(bound)
        if schema.get("format") in self._formats and "pattern" not in schema:
            schema["format"] = self._formats[schema["format"]]
        if isinstance(schema.get("required"), bool):  # draft 3's, which the parent reads
            del schema["required"]
        for name in schema.get("properties", ()):
            inner = given["properties"][name]
            if isinstance(inner, dict) and inner.get("required") is True:
                schema["required"] = [*schema.get("required", ()), name]
        needs = schema.pop("dependentRequired", {})
        needs = {name: Schema({"required": names}, schema.path) for name, names in needs.items()}
        for name, needed in [*needs.items(), *schema.pop("dependencies", {}).items()]:
            merged = schema.setdefault("dependentSchemas", {})
            both = Schema({"allOf": [merged.get(name), needed]}, schema.path)
            merged[name] = both if name in merged else needed

    def _register(self, place: _Place, given: dict[str, Any]) -> _Place:
        """Record the names by which a `$ref` can reach `place`, and return it with its base URI."""
        anchors = [given.get("$anchor"), given.get("$dynamicAnchor")]
        if isinstance(identifier := given.get(self._id_keyword), str):
            uri, anchor = _resolve(place.base, identifier)
            place = place._replace(base=uri)
            self._named.setdefault(uri, place)
            anchors.append(anchor)
        for anchor in filter(None, anchors):
            self._named.setdefault(f"{place.base}#{anchor}", place)
        return place

    def _link(self, schema: Schema, place: _Place) -> None:
        reference = schema.pop("$ref")
        uri, fragment = _resolve(place.base, reference)
        if fragment[:1] not in ("", "/"):
            target = self._named.get(f"{uri}#{fragment}")
        else:
            target = _follow(self._named.get(uri), fragment)
            # A model's schema that is pasted into a property keeps its own $defs, and its pointers.
            outer: _Place | None = place
            while target is None and outer is not None and reference.startswith("#"):
                target, outer = _follow(outer, fragment), outer.outer
        if target is None:
            why = "is not there" if uri in self._named else "is in another document"
            error = cannot_enforce("$ref", schema, f"{reference[:200]!r} {why}")
            self._fault(error, place.child("$ref").path)
        else:
            schema["$ref"] = f"urn:target:{len(self.targets)}"
            self.targets[schema["$ref"]] = self._schema(target)


def _is_limited_decimal(branches: Sequence[Schema]) -> bool:
    """Pydantic writes a `Decimal` as a number or any string, though that must spell such a number.

    Without a limit on the number, it cannot be told from `float | str`.
    """
    match branches:
        case [{"type": "number"} as number, string, *others] if string == {"type": "string"}:
            is_limited = bool(number.keys() & KEYWORDS_BY_TYPE["number"])
            return is_limited and others in ([], [{"type": "null"}])
    return False


def _resolve(base: str, reference: str) -> tuple[str, str]:
    """Return the URI and the fragment that `reference` names."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri), unquote(fragment)
    except ValueError:
        return uri, unquote(fragment)


def _follow(place: _Place | None, path: str) -> _Place | None:
    try:
        for key in keys_of(path):
            place = place and place.child(int(key) if isinstance(place.value, list) else key)
    except (LookupError, TypeError, ValueError):
        return None
    return place
