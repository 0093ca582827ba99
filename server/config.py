"""The flags of `tokenloom serve` that are not the engine's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..engine.errors import StartupError

KEY_VARIABLE = "TOKENLOOM_API_KEY"


def _keys_from_environment() -> list[str]:
    return [os.environ[KEY_VARIABLE].strip()] if KEY_VARIABLE in os.environ else []


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] = ()
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    api_key: Sequence[str] = field(default_factory=_keys_from_environment, repr=False)
    allowed_origins: Sequence[str] = ()
    max_waiting_requests: int = 16_384
    max_body_bytes: int = 32 * 2**20
    drain_seconds: int = 25

    def __post_init__(self) -> None:
        # An empty key is most often an unset secret, and must not leave the server open.
        if not all(key.strip() == key != "" for key in self.api_key):
            raise StartupError(f"--api-key or {KEY_VARIABLE} is empty, or has a space at one end")
        for name, least in {
            "max_waiting_requests": 0,
            "max_body_bytes": 1,
            "drain_seconds": 0,
        }.items():
            if getattr(self, name) < least:
                raise StartupError(f"--{name.replace('_', '-')} must be at least {least}")
