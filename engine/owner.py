"""An engine's lifetime, for both faces of the Python API."""

import os
import weakref
from typing import Any, Self

from .config import EngineConfig
from .engine import start_engine


class EngineOwner:
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Load and warm up `model`, a hub id or a folder. Raises `StartupError`.

        `settings` are the engine flags of `tokenloom serve`, with underscores.
        """
        self._engine = start_engine(EngineConfig.from_settings(model, settings))
        # Also runs at exit, where a thread left inside JAX would abort the process.
        self._close = weakref.finalize(self, self._engine.close)

    def close(self) -> None:
        """Stop the engine and free its memory. Calls still waiting raise `GenerationError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
