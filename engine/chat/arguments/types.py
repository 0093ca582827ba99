"""Gives an argument that a model wrote as bare text the type that its tool's schema asks for."""

import ast
import json
import re
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from ..reader import strict_json

ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_NAMES |= {dict: "object", type(None): "null"}
# Templates print earlier calls' values with Python's `str`, and models write what they were shown.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_VISITS = 200  # of subschemas, since references may loop or multiply


def argument_types(parameters: Any, key: str) -> frozenset[str]:
    """The JSON types that a tool's `parameters` admit for `key`. Where it is unclear, all."""
    visits = 0

    def types(schema: Any, scopes: list[Any], inside: bool) -> frozenset[str]:
        """With `inside`, these are the types of the schema's member, and not its own.

        `scopes` are the enclosing schemas, since a property may keep its own `$defs`.
        """
        nonlocal visits
        if not isinstance(schema, dict) or (visits := visits + 1) > _MAX_VISITS:
            return ANY
        scopes, found = [*scopes, schema], ANY if inside else _stated_types(schema)
        if inside and (members := _members(schema, key)):
            found = frozenset().union(*(types(member, scopes, False) for member in members))
        targets = (_referenced(scope, schema.get("$ref")) for scope in scopes)
        for part in [next(filter(None, targets), None), *_listed(schema.get("allOf"))]:
            found &= types(part, scopes, inside)
        for keyword in "anyOf", "oneOf":
            branches = [types(branch, scopes, inside) for branch in _listed(schema.get(keyword))]
            # A branch that does not mention the member says nothing of its type.
            if branches := [each for each in branches if not (inside and each == ANY)]:
                found &= frozenset().union(*branches)
        return found | {"null"} if schema.get("nullable") is True and not inside else found

    return types(parameters, [], True) or ANY


def typed_value(text: str, types: frozenset[str]) -> str:
    """Returns JSON. The text stays a string if it is no other value that would serve better."""
    source = text.strip()
    if "string" not in types:
        source = _as_json(source)
    elif types != ANY:
        source = _PYTHON_WORDS.get(source, source)
    if isinstance(parsed := strict_json(f"[{source}]"), list) and len(parsed) == 1:
        kind = _NAMES[type(parsed[0])]
        if "string" not in types or (kind != "string" and kind in types):
            return source
    return json.dumps(text, ensure_ascii=False)


def _as_json(source: str) -> str:
    """Respells a value that is written as Python would, or has raw newlines in its strings."""
    if strict_json(f"[{source}]") is not None:
        return source
    if source.lower() in _PYTHON_WORDS.values():
        return source.lower()
    for parse in partial(json.loads, strict=False), ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.dumps(parse(source), ensure_ascii=False)
    return source


def _stated_types(schema: dict[str, Any]) -> frozenset[str]:
    stated = schema.get("type")
    names = {name for name in _listed(stated) or [stated] if isinstance(name, str)}
    found = frozenset(names | {"integer"} if "number" in names else names) & ANY or ANY
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    return found & {_NAMES[type(value)] for value in values} if values else found


def _members(schema: dict[str, Any], key: str) -> list[Any]:
    """The schemas that may apply to a key. A client's patterns are not run outside the sandbox."""
    properties, patterns = schema.get("properties"), schema.get("patternProperties")
    if isinstance(properties, dict) and key in properties:
        return [properties[key]]
    others = [*patterns.values()] if isinstance(patterns, dict) else []
    return others + [each for each in [schema.get("additionalProperties")] if each]


def _referenced(scope: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not re.match(r"#(/|$)", reference):
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            scope = scope[int(key) if isinstance(scope, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return scope


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
