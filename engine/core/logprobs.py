"""Reads logprobs back from the device. A failure here costs the logprobs, never the text."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ...sampling.ops.logprobs import TokenLogprobs
from ..results import TokenLogprob


class LogprobsReader:
    """Copies a step's logprobs to the host on first use, so steps that want none copy nothing."""

    def __init__(self, logprobs_on_device: TokenLogprobs) -> None:
        self._on_device = logprobs_on_device
        self._lists: dict[int, list[Any]] = {}  # all rows as lists, by the number of alternatives

    @cached_property
    def _on_host(self) -> list[Any]:
        return [np.asarray(array) for array in self._on_device]

    def entry(self, row: int, token: int, alternatives: int) -> TokenLogprob:
        if (lists := self._lists.get(alternatives)) is None:
            logprobs, *top = self._on_host
            lists = [logprobs.tolist(), *(array[:, :alternatives].tolist() for array in top)]
            self._lists[alternatives] = lists
        logprob, ids, values = lists[0][row], lists[1][row], lists[2][row]
        if math.isnan(logprob):
            raise ValueError("the logprob is NaN")
        top = dict(zip(ids, values, strict=True))
        if values and not values[-1] > -math.inf:  # a token that could not be drawn is left out
            top = {i: value for i, value in top.items() if value > -math.inf}
        return TokenLogprob(token, logprob, top)
