"""Reads logprobs back from the device. A failure here costs the logprobs, never the text."""

import logging
import math
from functools import cached_property
from typing import Any

import numpy as np

from ..sampling.logprobs import Scores
from .errors import first_line
from .results import TokenLogprob
from .stats import Stats

logger = logging.getLogger(__name__)


class ScoreReader:
    """Fetches a step's scores when the first row asks for them, so unwanted ones never cross."""

    def __init__(self, scores: Scores) -> None:
        self._scores = scores

    @cached_property
    def _on_host(self) -> list[Any]:
        return [np.asarray(array) for array in self._scores]

    def entry(self, row: int, token: int, alternatives: int) -> TokenLogprob:
        logprobs, top_ids, top_logprobs = self._on_host
        if math.isnan(logprob := float(logprobs[row])):
            raise ValueError("the logprob is NaN")
        top = zip(
            top_ids[row, :alternatives].tolist(),
            top_logprobs[row, :alternatives].tolist(),
            strict=True,
        )
        # A token that could not have been drawn is no alternative.
        return TokenLogprob(token, logprob, {i: value for i, value in top if value > -math.inf})


def report_failure(stats: Stats, error: Exception) -> None:
    stats.logprob_failures += 1
    logger.warning("Logprobs failed, so a reply goes without them: %s", first_line(error))
