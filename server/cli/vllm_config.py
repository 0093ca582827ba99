"""Reads the settings that vLLM takes from outside its command line: a YAML file, and variables."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ...engine.errors import StartupError
from ..config import KEY_VARIABLE
from .flags import Settings

logger = logging.getLogger(__name__)

_THEIR_KEY = "VLLM_API_KEY"


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def read_yaml(name: str) -> Iterator[tuple[str, bool | list[str]]]:
    """Yields each flag, with its values or with whether it is on. Raises `StartupError`."""
    import yaml

    try:
        content = yaml.safe_load(Path(os.path.expanduser(name)).read_bytes()) or {}
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text might quote a key
        where = f" at line {mark.line + 1}" if mark else ""
        raise StartupError(f"{name} is not valid YAML{where}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{name} must map flags to their values, as in `port: 8000`")
    for key, value in content.items():
        flag = f"--{str(key).removeprefix('--')}"
        if isinstance(value, bool):
            yield flag, value
        elif isinstance(value, dict):
            yield flag, [json.dumps(value, default=str)]
        elif value is None:  # this is refused if the flag needs a value, as an unset key must be
            yield flag, []
        elif value != []:
            yield flag, list(map(str, value if isinstance(value, list) else [value]))


def with_variables(settings: Settings) -> Settings:
    """Adds vLLM's key if we were given none, so that a pasted line never leaves a server open."""
    if unread := sorted(n for n in os.environ if n.startswith("VLLM_") and n != _THEIR_KEY):
        logger.info("These variables change nothing here: %s", ", ".join(unread))
    if (key := os.environ.get(_THEIR_KEY)) is None:
        return settings
    if "api_key" in settings or KEY_VARIABLE in os.environ:
        logger.info("%s is passed over, for --api-key or %s", _THEIR_KEY, KEY_VARIABLE)
    elif key.strip():
        logger.info("%s is read as %s", _THEIR_KEY, KEY_VARIABLE)
        return settings | {"api_key": [key.strip()]}
    else:
        logger.warning("%s is empty, so clients need no key", _THEIR_KEY)
    return settings
