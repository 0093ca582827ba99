"""Rewrites xgrammar's structural tags, replacing each schema and regex with our own EBNF."""

import json
from typing import Any

from ..constraints import GrammarError
from .json_schema.effort import STYLES, best_effort_ebnf, schema_to_ebnf
from .json_schema.schema import pointer
from .regex.converter import regex_to_ebnf

_COMPOSITE = {"sequence", "or", "optional", "plus", "star", "repeat", "dispatch"}
_COMPOSITE |= {"triggered_tags", "tags_with_separator"}
_PASSED_THROUGH = {"const_string", "any_text", "grammar"}


def rewrite_tags(tags: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the new tags, and the keywords of best-effort schemas that they do not enforce."""
    if (
        isinstance(tags, dict) and "structures" in tags
    ):  # the legacy form, of structures and triggers
        try:
            listed = [
                {
                    "begin": each["begin"],
                    "content": {"type": "json_schema", "json_schema": each["schema"]},
                    "end": each["end"],
                }
                for each in tags["structures"]
            ]
            tags = {
                "format": {"type": "triggered_tags", "triggers": tags["triggers"], "tags": listed}
            }
        except (KeyError, TypeError):
            raise GrammarError(
                "it needs triggers, and structures of begin, schema and end"
            ) from None
    if not isinstance(tags, dict) or "format" not in tags:
        raise GrammarError("a structural tag needs format, or structures and triggers")
    unenforced: list[str] = []
    rewritten = _rewrite(tags["format"], "format", unenforced)
    return {"type": "structural_tag", "format": rewritten}, tuple(dict.fromkeys(unenforced))


def _rewrite(part: Any, path: str, unenforced: list[str]) -> Any:
    if isinstance(part, list):
        return [
            _rewrite(inner, path + pointer([index]), unenforced) for index, inner in enumerate(part)
        ]
    if not isinstance(part, dict):
        return part
    kind = str(part.get("type", "tag" if "begin" in part else None))
    if kind == "tag":
        path = f"the tag {str(part.get('begin')).strip()[:100]!r}"
        return {key: _rewrite(inner, path, unenforced) for key, inner in part.items()}
    if kind in _COMPOSITE:
        return {
            key: _rewrite(inner, path + pointer([key]), unenforced) for key, inner in part.items()
        }
    try:
        return (
            part
            if kind in _PASSED_THROUGH
            else {"type": "grammar", "grammar": _to_ebnf(kind, part, unenforced)}
        )
    except GrammarError as error:
        raise GrammarError(f"in {path}, {error}") from None


def _to_ebnf(kind: str, part: dict[str, Any], unenforced: list[str]) -> str:
    if kind == "regex" and isinstance(part.get("pattern"), str):
        return regex_to_ebnf(part["pattern"])
    if kind != "json_schema":
        raise GrammarError(f"the format {kind[:40]!r} is malformed or not supported")
    for key, value in part.items():
        if value and key not in ("type", "json_schema", "best_effort", "style"):
            raise GrammarError(f"{key[:40]} is not supported")
    if (style := str(part.get("style") or "json")) not in STYLES:
        raise GrammarError(f"the style {style[:40]!r} is not supported")
    if not part.get("best_effort"):
        return schema_to_ebnf(part.get("json_schema"), style)
    ebnf, dropped = best_effort_ebnf(part.get("json_schema"), style, str(part["best_effort"]))
    unenforced += dropped
    return ebnf


def without_best_effort_schemas(tags: str) -> str:
    """Return the JSON of `tags` less each best-effort schema, which then permits any object."""

    def replace(part: dict[str, Any]) -> dict[str, Any]:
        is_best_effort = part.get("type") == "json_schema" and part.get("best_effort")
        return part | {"json_schema": None} if is_best_effort else part

    return json.dumps(json.loads(tags, object_hook=replace), separators=(",", ":"))
