"""Declares a setting once, for the command line, the TOML file and `LLM`'s keywords."""

import os
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from ..sampling.checks import Checked, OneOf, ValueType, check_list
from ..sampling.errors import refuse


@dataclass(frozen=True)
class Setting:
    default: Any
    type: ValueType
    help: str  # "%(default)s" stands for the default
    group: str | None  # its heading in --help; `None` gives it no flag
    metavar: str | None


def setting(
    default: Any,
    type: ValueType,
    help: str,
    *,
    group: str | None,
    metavar: str | None = None,
    **field_options: Any,
) -> Any:
    """Declares a field of a config dataclass. The field `a_b` gets the flag `--a-b`."""
    metadata = {"setting": Setting(default, type, help, group, metavar)}
    default = MISSING if "default_factory" in field_options else default
    return field(default=default, metadata=metadata, **field_options)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def settings_of(config_class: Any) -> dict[str, Setting]:
    return {each.name: each.metadata["setting"] for each in fields(config_class) if each.metadata}


def _check_path_or_text(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise refuse(name, "a string or a path", value)
    return text


TEXT = Checked(str, _check_path_or_text)
TEXTS = Checked(list[str], check_list)
QUANTIZATION = OneOf(("int8", "fp8", "compressed-tensors", "mxfp4", "awq", "gptq"))
