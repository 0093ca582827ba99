"""Requests in, token events out. Knows no HTTP."""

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
