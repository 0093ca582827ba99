"""Makes flags from the config classes' fields, and config objects from the flags' values.

No flag has a default here, so that a config file can fill in what is not given.
"""

import argparse
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from ...engine.config import EngineConfig, SliceConfig
from ...engine.errors import StartupError
from ...engine.settings import Setting, flag_of, settings_of
from ...sampling.checks import OneOf
from ..config import ReplicaConfig, ServerConfig

Parser = argparse.ArgumentParser
Settings = dict[str, Any]  # what a command is given: its flags, over the values of a config file
Config = TypeVar("Config")

ENGINE_SETTINGS = settings_of(EngineConfig)
BATCH_SETTINGS = ENGINE_SETTINGS | settings_of(ReplicaConfig)
SERVE_SETTINGS = BATCH_SETTINGS | settings_of(ServerConfig) | settings_of(SliceConfig)


def flag_options(declared: Setting) -> dict[str, Any]:
    """The keywords of `add_argument` for a setting."""
    options: dict[str, Any] = {"help": declared.help.replace("%(default)s", str(declared.default))}
    json_type = declared.type.json_type
    if isinstance(declared.type, OneOf):
        return options | {"choices": declared.type.choices}
    if json_type is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if json_type in (int, float):
        return options | {"type": json_type, "metavar": declared.metavar or "N"}
    if json_type == list[str]:
        options |= {"action": "extend", "nargs": "+"}
    return options | {"metavar": declared.metavar}


def _add_flags(parser: Parser, settings: Mapping[str, Setting], **groups: Any) -> None:
    """`groups` are the argument groups that the parser has already, by their headings."""
    for name, declared in settings.items():
        if declared.group is None:
            continue
        if declared.group not in groups:
            groups[declared.group] = parser.add_argument_group(declared.group)
        groups[declared.group].add_argument(flag_of(name), **flag_options(declared))


def add_engine_flags(parser: Parser, settings: Mapping[str, Setting] = ENGINE_SETTINGS) -> None:
    model = parser.add_argument_group("model")
    model.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face hub id or folder, or a converted checkpoint",
    )
    model.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        help="a shipped config, such as v6e-8-llama-3.3-70b, or a TOML file; flags beat it",
    )
    _add_flags(parser, settings, model=model)


def add_chat_flags(parser: Parser) -> None:
    _add_flags(parser, {name: s for name, s in SERVE_SETTINGS.items() if s.group == "chat"})


def add_serve_flags(parser: Parser) -> None:
    add_engine_flags(parser, SERVE_SETTINGS)


def pick(kind: type[Config], settings: Settings) -> Config:
    """Builds a dataclass from those settings that are its fields."""
    names = [field.name for field in fields(kind)]  # pyright: ignore[reportArgumentType]
    if "model" in names and "model" not in settings:
        raise StartupError("name a MODEL, or a --config that has one")
    return kind(**{name: settings[name] for name in names if name in settings})
