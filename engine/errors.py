"""What the engine raises, besides `InvalidRequestError` for bad input."""

import difflib
import logging
from collections.abc import Iterable

logger = logging.getLogger(__name__)


class StartupError(RuntimeError):
    """The model cannot be served with these settings. The message is one line, fit for a user."""


class GenerationError(RuntimeError):
    """A request failed after it was accepted. Other requests are not affected."""

    @property
    def summary(self) -> str:
        """The message for the log, which must hold none of a request's text."""
        return str(self)


class ReplyValidationError(GenerationError):
    """A finished reply broke its constraint. The message may quote the reply."""

    @property
    def summary(self) -> str:
        return "the reply failed its last validation"


class EngineStoppedError(GenerationError):
    """The engine was closed, or its step failed. It accepts nothing more."""


class EngineUnavailableError(GenerationError):
    """The engine is asleep, or lacks whole weights. It takes requests again once that is mended."""


def nearest(name: object, known: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(str(name), list(known), n=1, cutoff=0)[0]!r}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def warn_of_lost_logprobs(error: Exception) -> None:
    logger.warning("Logprobs failed, so a reply goes without them: %s", first_line(error))
