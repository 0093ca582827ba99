"""Reads `--config`: a TOML file of the flags of `serve`, a slice, and an architecture."""

import json
import os
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from ...engine.errors import StartupError, nearest
from ...sampling.checks import OneOf
from .flags import SERVE_SETTINGS

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_TABLES = {"architecture", *(name for name, s in SERVE_SETTINGS.items() if s.metavar == "JSON")}


def shipped_configs() -> dict[str, Any]:
    found = sorted(files("tokenloom.tpu_configs").iterdir(), key=str)
    return {file.name.removesuffix(".toml"): file for file in found if file.name.endswith(".toml")}


def apply_config(flags: dict[str, Any]) -> dict[str, Any]:
    """Lays the flags that were given over the values of the config file that they name."""
    given = {name: value for name, value in flags.items() if value is not None}
    stored = read_config(name) if (name := given.pop("config", None)) is not None else {}
    if "model" in stored and given.get("model", stored["model"]) != stored["model"]:
        for key in "architecture", "revision":  # they describe the file's own model
            stored.pop(key, None)
    if "tensor_parallel_size" in given and name and name.removesuffix(".toml") in shipped_configs():
        stored.pop("data_parallel_size", None)  # it assumes an equal share of the slice
    return stored | given


def read_config(name: str) -> dict[str, Any]:
    settings, known = {}, ["model", *SERVE_SETTINGS, "slice"]
    for key, value in _parse(name).items():
        setting = key.replace("-", "_")
        if setting not in known:
            raise StartupError(f"{name}: unknown key {key!r}; {nearest(key, known)}")
        for inner in value if setting == "architecture" and isinstance(value, dict) else ():
            if inner.replace("-", "_") in known:  # TOML would hide it there
                raise StartupError(f"{name}: {inner} belongs above [architecture]")
        if setting in settings:
            raise StartupError(f"{name}: {setting} is set twice")
        try:
            settings[setting] = _as_flag_value(setting, value)
        except (TypeError, ValueError) as error:
            raise StartupError(f"{name}: {key} must be {error}") from None
    return settings


def _parse(name: str) -> dict[str, Any]:
    shipped, path = shipped_configs(), Path(os.path.expanduser(name))
    if not os.path.exists(path) and name.removesuffix(".toml") not in shipped:
        raise StartupError(
            f"--config {name} is neither a file nor a shipped config; {nearest(name, shipped)} "
            f"(all: {', '.join(shipped)})"
        )
    try:
        data = (path if os.path.exists(path) else shipped[name.removesuffix(".toml")]).read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{name} is not valid TOML: {error}") from None


def _as_flag_value(setting: str, value: Any) -> Any:
    """Converts a TOML value to what its flag would give. An error's text says what it must be."""
    if setting in _TABLES and isinstance(value, dict):
        return json.dumps(value, default=str)
    if setting == "architecture":
        raise TypeError(f"a table, got {value!r}")
    declared = SERVE_SETTINGS[setting].type if setting in SERVE_SETTINGS else None
    if isinstance(declared, OneOf):
        if value not in declared.choices:
            raise ValueError(f"one of {', '.join(declared.choices)}, got {value!r}")
        return value
    json_type = declared.json_type if declared else str
    if json_type == list[str]:
        items = value if isinstance(value, list) and value else [value]
        return [_of_type(str, item) for item in items]
    return _of_type(json_type, value)


def _of_type(json_type: type, value: Any) -> Any:
    if type(value) is not json_type and (json_type, type(value)) != (float, int):
        raise TypeError(f"{_TYPE_NAMES[json_type]}, got {value!r}")
    return value
