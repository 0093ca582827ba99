"""The settings of LoRA that need more than a range check."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...sampling.checks import check_list
from ...sampling.errors import invalid, refuse


class LoraShape(NamedTuple):
    """The room that the devices keep for adapters."""

    slots: int
    rank: int
    modules: tuple[str, ...]  # ours, such as "query"


def check_lora_modules(name: str, value: Any) -> dict[str, str]:
    """Takes paths by name, or a list in vLLM's forms: NAME=PATH, or JSON with those two keys."""
    found: dict[str, str] = {}
    for entry in value.items() if isinstance(value, Mapping) else check_list(name, value):
        match _split(entry):
            case (str(key), str() | os.PathLike() as path) if key and path:
                if key in found:
                    raise invalid(name, f" names {key!r} twice")
                found[key] = os.fspath(path)
            case _:
                raise refuse(name, "a list of NAME=PATH", entry)
    return found


def _split(entry: Any) -> Any:
    if not isinstance(entry, str):
        return entry
    with suppress(ValueError, LookupError, TypeError):
        given = json.loads(entry)
        return given["name"], given["path"]
    return entry.split("=", 1)
