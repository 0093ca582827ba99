"""Brings content that is not yet text or a list of parts into one of those forms."""

from itertools import groupby
from typing import Any

from ...engine.chat.conversation import json_text
from .base import TEXT_TYPES

# A tool's own data may have a key "type" too, so a part must also have its type's shape.
_KEYS_OF_PARTS = {
    **{kind: (kind,) for kind in ("image_url", "audio_url", "video_url", "input_audio")},
    "browser_state": ("tabs",),
    "file": ("file_data",),
    "image": ("source", "data", "image", "base64"),
    "input_file": ("file_data", "file_id", "file_url"),
    "input_image": ("image_url", "file_id"),
    "tool_reference": ("tool_name",),
}
_UNREADABLE_KEYS = ("type", "cache_control", "citations", "media_type")


def _is_part(value: Any) -> bool:
    match value:
        case (
            {"type": "document", "source": {"type": str()}}
            | {"type": "search_result", "source": str(), "content": list()}
            | {"type": "file", "file": {"file_data": _} | {"file_id": _}}
        ):
            return True
        case {"type": str(kind)} if kind in TEXT_TYPES:
            return "text" in value and not isinstance(value["text"], dict | list)
        case {"type": str(kind)}:
            return any(key in value for key in _KEYS_OF_PARTS.get(kind, ()))
    return False


def as_parts(content: Any) -> Any:
    """Puts a lone part in a list, and makes a text part of each run of bare strings.

    The limits on a body bound its objects far below its strings, so each string cannot be a part.
    """
    if isinstance(content, dict) and "type" in content:
        return [content]
    if not isinstance(content, list):
        return content
    parts = []
    for kind, run in groupby(content, type):
        items = list(run)
        parts += [{"text": "\n".join(items)}] if kind is str else items
        if kind not in (str, dict):  # validation stops there
            break
    return parts


def tool_output(content: Any) -> Any:
    """Programs send whatever their function returned. What is not a part becomes its JSON."""
    if content is None or content == []:
        return content
    if _is_part(content):
        return [content]
    if not (isinstance(content, list) and any(map(_is_part, content))):
        return json_text(content)
    parts = []
    for are_parts, run in groupby(content, _is_part):
        items = list(run)
        parts += items if are_parts or set(map(type, items)) == {str} else [json_text(items)[1:-1]]
    return parts


def record_text(record: Any) -> str:
    """Writes out what a hosted tool returned. Each has its own records, and more are added."""
    lines = []

    def write(value: Any) -> None:
        if isinstance(value, dict):
            if value.get("type") == "base64":
                raise ValueError("only text is supported, and this result holds a file")
            for key, inner in value.items():
                if inner is None or key in _UNREADABLE_KEYS or key.startswith("encrypted_"):
                    continue
                if isinstance(inner, dict | list):
                    write(inner)
                else:
                    lines.append(f"{key}: {inner}")
        elif isinstance(value, list):
            for item in value:
                write(item)
        elif value is not None:
            lines.append(str(value))

    write(record)
    return "\n".join(lines)
