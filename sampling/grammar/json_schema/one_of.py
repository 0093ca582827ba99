"""Narrows a branch of `oneOf` until no value of it can match another branch."""

from .document import Case, Document, Node, cannot_enforce, pointer


def exclude_rivals(document: Document, case: Case, kind: str) -> Case:
    """For the values of one type."""
    for rival in case.rivals:
        for other in document.cases([rival]):
            if _may_have_type(other, kind):
                schema = _telling_property(document, case, other) if kind == "object" else None
                if schema is None:
                    why = (
                        "its branches must differ in type, in a constant or in a required property"
                    )
                    raise cannot_enforce("oneOf", rival.path.rpartition("/oneOf/")[0], why)
                if schema:
                    case = Case((*case.nodes, Node(schema, case.path + pointer([str(schema)]))))
    return case


def _may_have_type(case: Case, kind: str) -> bool:
    types = case.possible_types()
    for values in case.enumerations():
        types = [each for each in types if each in {_TYPE_NAMES[type(v)] for v in values}]
    return ("integer" if kind == "number" else kind) in types


_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_TYPE_NAMES |= {int: "integer", float: "integer"}  # the two kinds of number count as one here


def _telling_property(document: Document, case: Case, other: Case) -> dict[str, object] | None:
    """What must be added to `case` so that its objects never match `other`; None if nothing can."""
    required = case.names("required")
    for name in dict.fromkeys(required + case.names("properties")):
        ours, theirs = document.cases(case.property_schemas(name)), other.property_schemas(name)
        if ours and theirs and all(_never_matches(document, each, theirs) for each in ours):
            return {} if name in required else {"required": [name]}
    for name in other.names("required"):
        if name not in required:
            return {"properties": {name: False}}
    return None


def _never_matches(document: Document, case: Case, nodes: list[Node]) -> bool:
    if (values := document.listed_values(case)) is not None:
        return not any(document.allows(nodes, value) for value in values)
    others = document.cases(nodes)
    return not any(_may_have_type(o, kind) for o in others for kind in case.possible_types())
