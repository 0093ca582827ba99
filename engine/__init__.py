"""Requests in, tokens out. Knows no HTTP."""

from typing import TYPE_CHECKING

from ..sampling.lazy import lazy_exports
from .errors import GenerationError, StartupError
from .results import Choice, Delta, Result, TokenLogprob

if TYPE_CHECKING:
    from .llm import LLM, AsyncLLM
else:
    __getattr__, __dir__ = lazy_exports(__name__, {".llm": ("LLM", "AsyncLLM")})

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
