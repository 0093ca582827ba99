"""Reads a model's JSON files, with errors that name the file. It needs no JAX."""

import json
from pathlib import Path
from typing import Any

from ..errors import StartupError

GENERATION_CONFIG = "generation_config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))  # from bytes, so that a BOM is understood
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{origin} must hold a JSON object")
    return content


def read_end_tokens(content: dict[str, Any], origin: str) -> set[int]:
    value = content.get("eos_token_id")
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in listed):
        raise StartupError(f"{origin}: eos_token_id must be token ids, got {value!r}")
    return set(listed)
