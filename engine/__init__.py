"""Requests in, token events out. Knows no HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .async_llm import AsyncLLM
    from .errors import GenerationError, StartupError
    from .llm import LLM
    from .results import Choice, Delta, Result, TokenLogprob

__all__ = [
    "LLM",
    "AsyncLLM",
    "Choice",
    "Delta",
    "GenerationError",
    "Result",
    "StartupError",
    "TokenLogprob",
]

# Each is imported on first use, so that a light module of this package does not bring JAX with it.
_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    **dict.fromkeys(("GenerationError", "StartupError"), "errors"),
    **dict.fromkeys(("Choice", "Delta", "Result", "TokenLogprob"), "results"),
}

if not TYPE_CHECKING:  # a checker that saw it would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
