"""Narrows a conjunction to values of one type that rules can generate, or refuses it.

`oneOf` is enforced by narrowing each branch until none of its values matches another branch.
"""

import math
from typing import NamedTuple

from ..regex import patterns as p
from .document import Conjunction, Document
from .scalars import keyword_errors, size_limits, string_pattern
from .schema import FALSE, Schema, cannot_enforce

_UNSUPPORTED = {"any": ("not", "if"), "array": ("contains",)}


class StringSet(NamedTuple):
    conjunction: Conjunction
    pattern: p.Pattern
    min_length: int = 0
    max_length: float = math.inf


def refuse_unsupported(conjunction: Conjunction, kind: str) -> None:
    for node in conjunction.nodes:
        for keyword in _UNSUPPORTED.get(kind, ()):
            if keyword in node and (keyword != "if" or node.keys() & {"then", "else"}):
                raise cannot_enforce(keyword, node)


def make_disjoint(document: Document, conjunction: Conjunction, kind: str) -> Conjunction:
    """Narrow `conjunction` so that its values of type `kind` match no excluded branch.

    Only objects can be narrowed. Any other overlap in type is refused.
    """
    refuse_unsupported(conjunction, kind)
    conjunction = conjunction.with_unevaluated()
    for owner, branch in conjunction.excluded:
        for other in document.expand([branch]):
            if other.may_have_type(kind):
                schema = _discriminator(document, conjunction, other) if kind == "object" else None
                if schema is None:
                    why = (
                        "its branches must differ in type, in a constant or in a required property"
                    )
                    raise cannot_enforce("oneOf", owner, why)
                conjunction = conjunction.narrowed(schema) if schema else conjunction
    return conjunction


def string_sets(
    document: Document, nodes: list[Schema], *, generated: bool = False
) -> list[StringSet]:
    """Return the strings that satisfy `nodes`; with `generated`, only where strings are meant."""
    found = []
    for each in document.expand(nodes):
        if (values := document.enum_values(each)) is not None:
            listed = p.union(*(p.literal(v) for v in values if isinstance(v, str)))
            found.append(StringSet(each, listed))
        elif "string" in (each.generated_types() if generated else each.possible_types()):
            refuse_unsupported(each, "any")
            make_disjoint(document, each, "string")
            with keyword_errors(each, "string"):
                found.append(
                    StringSet(each, string_pattern(document, each), *size_limits(each, "Length"))
                )
    return found


def _discriminator(
    document: Document, conjunction: Conjunction, other: Conjunction
) -> dict[str, object] | None:
    """Return a schema to add to `conjunction` so that its objects never match `other`.

    The schema is empty if the two are disjoint already. None means that no property separates them.
    """
    required = conjunction.names("required")
    for name in dict.fromkeys(required + conjunction.names("properties")):
        ours = document.expand(conjunction.property_schemas(name))
        theirs = other.property_schemas(name)
        if ours and theirs and all(_never_matches(document, each, theirs) for each in ours):
            return {} if name in required else {"required": [name]}
    for name in other.names("required"):
        if name not in required:
            return {"properties": {name: FALSE}}
    return None


def _never_matches(document: Document, conjunction: Conjunction, nodes: list[Schema]) -> bool:
    if (values := document.enum_values(conjunction)) is not None:
        return not any(document.is_valid(nodes, value) for value in values)
    others = document.expand(nodes)
    return not any(o.may_have_type(kind) for o in others for kind in conjunction.possible_types())
