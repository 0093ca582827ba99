"""Builds grammars in xgrammar's format for structural tags."""

import re
from typing import Any

Grammar = dict[str, Any]


def sequence(*parts: Grammar | str) -> Grammar:
    """A string stands for itself."""
    elements = [
        {"type": "const_string", "value": part} if isinstance(part, str) else part
        for part in parts
        if part
    ]
    return {"type": "sequence", "elements": elements}


def either(*parts: Grammar) -> Grammar:
    return {"type": "or", "elements": list(parts)}


def optional(part: Grammar) -> Grammar:
    return {"type": "optional", "content": part}


def regex(pattern: str) -> Grammar:
    return {"type": "regex", "pattern": pattern}


def text_without(marker: str) -> Grammar:
    return regex(rf"(?s)(?!.*{re.escape(marker)}).*")
