"""The keywords that constrain a value, and what each may hold. Any other key is an annotation."""

from collections.abc import Callable
from typing import Any

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
KEYWORDS_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}

ONE_SCHEMA = {"additionalProperties", "propertyNames", "unevaluatedProperties", "not", "if"}
ONE_SCHEMA |= {"then", "else", "items", "additionalItems", "unevaluatedItems", "contains"}
ONE_SCHEMA |= {"contentSchema"}
SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
DEFINITIONS = ("$defs", "definitions")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and set(value) <= set(TYPES))


_COUNTS = [
    end + unit for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")
]
_SHAPES: list[tuple[Any, str, Callable[[Any], bool]]] = [
    (["type"], f"one of {', '.join(TYPES)}, or a list of them", _is_types),
    (["const", *ONE_SCHEMA], "", lambda _: True),  # a subschema is checked when it is read
    (["enum", "prefixItems"], "a list", lambda v: isinstance(v, list)),
    (["allOf", "anyOf", "oneOf"], "a list of schemas", lambda v: isinstance(v, list) and v != []),
    (SCHEMA_MAPS, "an object", lambda v: isinstance(v, dict)),
    (["required"], "a list of names", lambda v: isinstance(v, bool) or _is_names(v)),
    (
        ["dependentRequired"],
        "an object of lists of names",
        lambda v: isinstance(v, dict) and all(map(_is_names, v.values())),
    ),
    (_COUNTS, "a whole number, 0 or more", lambda v: _is_number(v) and v >= 0 and v % 1 == 0),
    (["minimum", "maximum"], "a number", _is_number),
    (["exclusiveMinimum", "exclusiveMaximum"], "a number", lambda v: isinstance(v, int | float)),
    (["multipleOf"], "a number above 0", lambda v: _is_number(v) and v > 0),
    (["uniqueItems", "nullable"], "true or false", lambda v: isinstance(v, bool)),
    (
        ["pattern", "format", "contentEncoding", "$ref", "$dynamicRef", "$recursiveRef"],
        "a string",
        lambda v: isinstance(v, str),
    ),
]
# Each keyword's shape in words, and its check.
SHAPES = {keyword: (words, check) for keywords, words, check in _SHAPES for keyword in keywords}
