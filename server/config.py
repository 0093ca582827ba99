"""The server's settings. Each one's default, range and help are declared here and nowhere else."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.chat.config import ChatConfig
from ..engine.errors import StartupError
from ..engine.settings import TEXT, TEXTS, flag_of, setting, settings_of
from ..engine.stream import BATCH_EVENTS
from ..sampling.checks import BOOLEAN, Integer
from ..sampling.errors import InvalidRequestError

KEY_VARIABLE = "TOKENLOOM_API_KEY"
_BODY_MIB = 32


def _keys_from_environment() -> list[str]:
    return [os.environ[KEY_VARIABLE].strip()] if KEY_VARIABLE in os.environ else []


@dataclass(frozen=True, kw_only=True)
class ServerConfig(ChatConfig):
    """The flags of `tokenloom serve` that are not the engine's."""

    served_model_name: Sequence[str] = setting(
        (),
        TEXTS,
        "the names that clients may ask for (default: MODEL)",
        group="chat",
        metavar="NAME",
    )

    host: str = setting("127.0.0.1", TEXT, "(default: %(default)s)", group="HTTP")
    port: int = setting(
        8000, Integer(), "0 picks one (default: %(default)s)", group="HTTP", metavar="PORT"
    )
    api_key: Sequence[str] = setting(
        (),
        TEXTS,
        f"clients must send one of these (default: {KEY_VARIABLE}, or else none)",
        group="HTTP",
        metavar="KEY",
        default_factory=_keys_from_environment,
        repr=False,
    )
    allowed_origins: Sequence[str] = setting(
        (),
        TEXTS,
        "web pages that may call the server (default: none, so CORS is off)",
        group="HTTP",
        metavar="ORIGIN",
    )
    enable_admin_routes: bool = setting(
        False,
        BOOLEAN,
        "let clients update weights, load adapters, pause, sleep and abort requests",
        group="HTTP",
    )
    max_waiting_requests: int = setting(
        16_384,
        Integer(0),
        "requests that may queue, before a 429 (default: %(default)s)",
        group="HTTP",
    )
    max_body_bytes: int = setting(
        _BODY_MIB * 2**20,
        Integer(1),
        f"in one request, before a 413 (default: {_BODY_MIB} MiB)",
        group="HTTP",
    )
    stream_interval: int = setting(
        1,
        Integer(1, BATCH_EVENTS),
        "tokens that a stream gathers before it sends them (default: %(default)s)",
        group="HTTP",
    )
    drain_seconds: int = setting(
        25,
        Integer(0),
        "for running requests to finish in, after SIGTERM (default: %(default)s)",
        group="HTTP",
    )

    def __post_init__(self) -> None:
        # An empty key is most often an unset secret, and must not leave the server open.
        if not all(key.strip() == key != "" for key in self.api_key):
            raise StartupError(f"--api-key or {KEY_VARIABLE} is empty, or has a space at one end")
        for name, declared in settings_of(self).items():
            if (value := getattr(self, name)) is None:
                continue
            flag, kind = flag_of(name), declared.type
            if isinstance(kind, Integer) and value < kind.low:
                raise StartupError(f"{flag} must be at least {kind.low}")
            try:
                object.__setattr__(self, name, kind.check(flag, value))
            except InvalidRequestError as error:
                raise StartupError(error.message) from None


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """Where a command runs its engines."""

    data_parallel_size: int = setting(
        1,
        Integer(1),
        "engines to run, each in its own process on its own devices (default: %(default)s)",
        group="devices",
    )
    engine_process: bool | None = setting(
        None,
        BOOLEAN,
        "run a lone engine in its own process too (default: on an accelerator)",
        group="devices",
    )

    def __post_init__(self) -> None:
        if self.data_parallel_size < 1:
            raise StartupError("--data-parallel-size must be at least 1")
