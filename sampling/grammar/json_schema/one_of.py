"""Enforces `oneOf` by narrowing each branch until none of its values matches another branch."""

from .document import Conjunction, Document, Node, cannot_enforce, pointer


def make_disjoint(document: Document, conjunction: Conjunction, kind: str) -> Conjunction:
    """Narrow `conjunction` so that its values of type `kind` match no excluded branch.

    Only objects can be narrowed. Any other overlap in type is refused.
    """
    for branch in conjunction.excluded:
        for other in document.expand([branch]):
            if _may_have_type(other, kind):
                schema = _discriminator(document, conjunction, other) if kind == "object" else None
                if schema is None:
                    why = (
                        "its branches must differ in type, in a constant or in a required property"
                    )
                    raise cannot_enforce("oneOf", branch.path.rpartition("/oneOf/")[0], why)
                if schema:
                    added = Node(schema, conjunction.path + pointer([str(schema)]))
                    conjunction = Conjunction((*conjunction.nodes, added))
    return conjunction


def _may_have_type(conjunction: Conjunction, kind: str) -> bool:
    types = conjunction.possible_types()
    for values in conjunction.enums():
        types = [each for each in types if each in {_TYPE_NAMES[type(v)] for v in values}]
    return ("integer" if kind == "number" else kind) in types


_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_TYPE_NAMES |= {int: "integer", float: "integer"}  # "integer" stands for any number here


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
            return {"properties": {name: False}}
    return None


def _never_matches(document: Document, conjunction: Conjunction, nodes: list[Node]) -> bool:
    if (values := document.enum_values(conjunction)) is not None:
        return not any(document.is_valid(nodes, value) for value in values)
    others = document.expand(nodes)
    return not any(_may_have_type(o, kind) for o in others for kind in conjunction.possible_types())
