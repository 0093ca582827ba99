"""What a command is given: its flags, over the values of a config file."""

from dataclasses import fields
from typing import Any, TypeVar

from ...engine.errors import StartupError

Settings = dict[str, Any]
Config = TypeVar("Config")


def pick(kind: type[Config], settings: Settings) -> Config:
    """A dataclass from the settings that are its fields."""
    names = [field.name for field in fields(kind)]  # pyright: ignore[reportArgumentType]
    if "model" in names and "model" not in settings:
        raise StartupError("name a MODEL, or a --config that has one")
    return kind(**{name: settings[name] for name in names if name in settings})
