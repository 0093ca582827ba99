"""Reads a model's JSON files, with errors that name the file. It needs no JAX."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import StartupError

GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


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


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each override replaces its key in config.json, but `text_config` is merged key by key."""
    merged = dict(config)
    if overrides.keys() & {"rope_scaling", "rope_parameters", "rope_theta"}:
        # Either spelling must beat the other, and new scaling must not lose the model's own base.
        for key in "rope_scaling", "rope_parameters":
            if isinstance(rope := merged.get(key), dict) and "rope_theta" in rope:
                merged[key] = {name: rope[name] for name in rope if name != "rope_theta"}
                merged["rope_theta"] = rope["rope_theta"]
        if "rope_parameters" in overrides:
            merged.pop("rope_scaling", None)
    for key, value in overrides.items():
        nested = key == "text_config" and all(isinstance(v, dict) for v in (value, config.get(key)))
        merged[key] = override_config(config[key], value) if nested else value
    return merged


def read_end_tokens(content: dict[str, Any], origin: str) -> set[int]:
    value = content.get("eos_token_id")
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in listed):
        raise StartupError(f"{origin}: eos_token_id must be token ids, got {value!r}")
    return set(listed)
