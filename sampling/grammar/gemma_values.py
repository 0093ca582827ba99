"""Gemma 4's spelling of JSON values: bare keys in alphabetical order, and raw strings."""

import json
import re
from typing import Any

QUOTE = '<|"|>'
BARE_KEY = r"""[^\s:,(){}\[\]<"'][^\s:,(){}\[\]<]*"""  # a plain quote would open a string


def spell_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else QUOTE + key + QUOTE


def spell_value(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{spell_key(key)}:{spell_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)
