"""Converts a schema in full, or as far as it can be enforced."""

from typing import Any

from ...constraints import GrammarError
from .arguments import KeywordsConverter
from .converter import SchemaConverter
from .document import Document
from .gemma import GemmaConverter
from .schema import KeywordError, keys_of, pointer
from .xml import GlmXmlConverter, GlmXmlLinesConverter, QwenXmlConverter

STYLES = {
    "json": SchemaConverter,
    "qwen_xml": QwenXmlConverter,
    "glm_xml": GlmXmlConverter,
    "glm_xml_lines": GlmXmlLinesConverter,
    "gemma": GemmaConverter,
    "python": KeywordsConverter,
}
MAX_RESTARTS = 20


def schema_to_ebnf(schema: Any, style: str = "json") -> str:
    return STYLES[style](Document(schema), lambda _: False).convert()


def best_effort_ebnf(schema: Any, style: str, label: str) -> tuple[str, list[str]]:
    """Return a grammar, and the keywords that it passes over, as dotted paths from `label`.

    If no keyword is to blame, the grammar is that of any object, and `label` itself is named.
    """
    dropped: list[str] = []
    try:
        document = Document(schema, dropped)
        for _ in range(MAX_RESTARTS if isinstance(schema, dict) else 0):
            try:
                ebnf = STYLES[style](document, lambda error: _drop(error, dropped)).convert()
            except KeywordError as error:  # that nothing satisfies a schema shows only at the end
                if not _drop(error, dropped) or "#/type" in dropped:
                    break
            else:
                return ebnf, [".".join([label, *keys_of(path)]) for path in dropped]
    except (GrammarError, RecursionError):
        pass
    return schema_to_ebnf({"type": "object"}, style), [label]


def _drop(error: KeywordError, dropped: list[str]) -> bool:
    """Drop the keywords at fault, and `type` only if no other is. Return whether any were left."""
    culprits = [(node, key) for node, key in error.culprits if key in node and not node.implied]
    culprits = [(node, key) for node, key in culprits if key != "type"] or culprits
    for node, keyword in culprits:
        dropped.append(node.path + ("" if node.is_false else pointer([keyword])))
        value = node.pop(keyword, None)
        if keyword == "oneOf":
            node.setdefault("anyOf", value)
        elif keyword == "patternProperties":
            node.pop("additionalProperties", None)  # it would now apply to the matching keys
    return bool(culprits)
