"""What the engine raises, besides `InvalidRequestError` for bad input."""

import difflib
from collections.abc import Iterable


class StartupError(RuntimeError):
    """The model cannot be served with these settings. The message is one line, fit for a user."""


class GenerationError(RuntimeError):
    """A request failed after it was accepted. Other requests are not affected."""

    @property
    def summary(self) -> str:
        """For the log. What follows a colon may quote the request's own text."""
        return str(self).partition(":")[0]


class EngineStoppedError(GenerationError):
    """The engine was closed, or its step failed. It accepts nothing more."""


def nearest(name: object, known: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(str(name), list(known), n=1, cutoff=0)[0]!r}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
