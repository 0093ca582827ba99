"""What each command does. Each imports only what it needs, so that some run without FastAPI."""

import json
import logging
import signal
from dataclasses import fields
from typing import Any, TypeVar

from ...engine.config import EngineConfig
from ...engine.errors import StartupError

Settings = dict[str, Any]
Config = TypeVar("Config")


def _pick(kind: type[Config], settings: Settings) -> Config:
    names = [field.name for field in fields(kind)]  # pyright: ignore[reportArgumentType]
    if "model" in names and "model" not in settings:
        raise StartupError("name a MODEL, or a --config that has one")
    return kind(**{name: settings[name] for name in names if name in settings})


def serve(settings: Settings) -> None:
    from ...engine.hosts import SliceConfig
    from ..config import ServerConfig
    from ..serve import serve

    serve(
        _pick(EngineConfig, settings), _pick(ServerConfig, settings), _pick(SliceConfig, settings)
    )


def convert(settings: Settings) -> None:
    from ...engine.convert import convert

    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that it can tidy up
    convert(_pick(EngineConfig, settings), settings["out"], overwrite=settings["overwrite"])


def plan(settings: Settings) -> None:
    from ...engine.plan.report import make_plan

    if (target := settings.get("target", settings.get("slice"))) is None:
        raise StartupError("name a --target, or a --config that has a slice")
    report = make_plan(_pick(EngineConfig, settings | {"load_format": "dummy"}), target)
    print(json.dumps(report.as_dict(), indent=2) if settings["json"] else report.as_text())
    if report.problem:
        raise StartupError(report.problem)


def doctor(settings: Settings) -> None:
    from ...engine.doctor.report import examine

    logging.getLogger("tokenloom").setLevel(logging.ERROR)
    if failed := examine(lambda line: print(line, flush=True)):
        raise StartupError(f"{failed} of the checks failed")
