"""Reads `--config`: a TOML file of the flags of `serve`, a slice, and an architecture."""

import argparse
import json
import os
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from ...engine.errors import StartupError, nearest
from .flags import add_serve_flags


def shipped_configs() -> dict[str, Any]:
    found = sorted(files("tokenloom.tpu_configs").iterdir(), key=str)
    return {file.name.removesuffix(".toml"): file for file in found if file.name.endswith(".toml")}


def apply_config(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, over the values of the file that they name."""
    given = {name: value for name, value in flags.items() if value is not None}
    stored = read_config(name) if (name := given.pop("config", None)) is not None else {}
    if "model" in stored and given.get("model", stored["model"]) != stored["model"]:
        for key in "architecture", "revision":  # they describe the file's own model
            stored.pop(key, None)
    return stored | given


def read_config(name: str) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False)
    add_serve_flags(parser)
    actions = {action.dest: action for action in parser._actions if action.dest != "config"}
    settings = {}
    for key, value in _parse(name).items():
        setting = key.replace("-", "_")
        if setting not in (known := [*actions, "slice", "architecture"]):
            raise StartupError(f"{name}: unknown key {key!r}; {nearest(key, known)}")
        for inner in value if setting == "architecture" and isinstance(value, dict) else ():
            if inner.replace("-", "_") in known:  # TOML would hide it there
                raise StartupError(f"{name}: {inner} belongs above [architecture]")
        if setting in settings:
            raise StartupError(f"{name}: {setting} is set twice")
        try:
            settings[setting] = _checked(setting, value, actions.get(setting))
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


def _checked(setting: str, value: Any, action: argparse.Action | None) -> Any:
    """The value as its flag would give it. The error says what it must be."""
    if setting in ("architecture", "override_generation_config") and isinstance(value, dict):
        return json.dumps(value, default=str)
    kind, wanted = str, "a string"
    if setting == "architecture":
        kind, wanted = dict, "a table"
    elif isinstance(action, argparse.BooleanOptionalAction):
        kind, wanted = bool, "true or false"
    elif action and action.type is int:
        kind, wanted = int, "an integer"
    elif action and action.nargs == "+":
        items = value if isinstance(value, list) and value else [value]
        return [_checked(setting, item, None) for item in items]
    if action and action.choices and value not in action.choices:
        raise ValueError(f"one of {', '.join(action.choices)}, got {value!r}")
    if type(value) is not kind:
        raise TypeError(f"{wanted}, got {value!r}")
    return value
