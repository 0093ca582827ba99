"""Captures a JAX profiler trace of the engine's first steps, for `--profile-dir`."""

import logging
from pathlib import Path

import jax

from ..errors import StartupError, first_line

logger = logging.getLogger(__name__)

STEPS = 100  # a trace is held in memory until it is written


class Profiler:
    """Traces the first `STEPS` steps, if given a folder. A failed trace is only a warning."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._steps = folder, 0
        try:
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--profile-dir {folder}: {error.strerror}") from None

    def before_step(self) -> None:
        if self._folder is None:
            return
        if self._steps == STEPS:
            self.close()
            return
        if self._steps == 0:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # tracing Python would slow the host severalfold
            try:
                jax.profiler.start_trace(self._folder, profiler_options=options)
            except Exception as error:
                logger.warning("No trace will be taken: %s", first_line(error))
                self._folder = None
        self._steps += 1

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None and self._steps:
            try:
                jax.profiler.stop_trace()
                logger.info("Wrote a trace of %d steps to %s", self._steps, folder)
            except Exception as error:
                logger.warning("The trace was not written: %s", first_line(error))
