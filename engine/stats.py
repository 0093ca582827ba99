"""The engine's counters. They are plain numbers, so that any metrics library can export them."""

import operator
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, get_args

from .results import FinishReason, WeightVersion

SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
NO_REPLICA = "no replica is ready; they are restarting"
_ADDED_UP = (
    *("running", "waiting", "cache_usage", "prompt_tokens", "generation_tokens", "preemptions"),
    *("prefix_queries", "prefix_hits", "drafts", "draft_tokens", "accepted_tokens"),
    *("logprob_failures", "compilations"),
)


class ReplicaStats(NamedTuple):
    ready: bool  # it is alive, and has the server's weights
    requests: int
    restarts: int


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += times
        self.total += seconds * times


@dataclass
class EngineStats:
    """A request with `n` choices counts as `n` requests, but its prompt counts once."""

    stop_reason: str | None = None  # set once the engine takes no more requests
    failure: str | None = None  # set if it stopped without being asked to
    paused: bool = False
    sleeping: bool = False
    has_weights: bool = True  # a sleep at level 2 and a failed update take them away
    update_failed: bool = False
    weight_version: WeightVersion = 0
    adapters: tuple[str, ...] = ()  # the names of those that are loaded
    # These two are counted from `submit`, so they never lag as the next two can.
    unfinished_groups: int = 0
    unfinished_choices: int = 0
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0  # in tokens, as are the hits
    prefix_hits: int = 0
    drafts: int = 0  # how often a row had any draft tokens verified
    draft_tokens: int = 0
    accepted_tokens: int = 0
    logprob_failures: int = 0
    compilations: int = 0
    replicas: tuple[ReplicaStats, ...] = ()  # empty for an engine in this process
    finished: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(FinishReason), 0)
    )
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    request_latency: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)

    @property
    def refusal(self) -> str | None:
        """Why an engine that has not stopped takes no requests for now."""
        if self.update_failed:
            return "a weight update failed midway, so the engine needs a whole one"
        if self.sleeping:
            return "the engine is asleep; wake it up"
        return None if self.has_weights else "the engine gave up its weights to sleep; update them"

    def snapshot(self, **changes: Any) -> "EngineStats":
        copied = replace(self, finished=dict(self.finished), **changes)
        for name, value in vars(self).items():
            if isinstance(value, Histogram):
                setattr(copied, name, Histogram(list(value.counts), value.total))
        return copied

    def without_counts(self) -> "EngineStats":
        state = "paused", "sleeping", "weight_version", "adapters"
        return EngineStats(**{name: getattr(self, name) for name in state})

    def add(self, other: "EngineStats") -> None:
        """Adds another engine's counters and gauges to these."""
        for name in _ADDED_UP:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for reason, count in other.finished.items():
            self.finished[reason] += count
        for name, own in vars(self).items():
            if isinstance(own, Histogram):
                own.counts = list(map(operator.add, own.counts, getattr(other, name).counts))
                own.total += getattr(other, name).total

    def count_first_token(self, seconds: float) -> None:
        self.generation_tokens += 1
        self.time_to_first_token.observe(seconds)

    def count_later_tokens(self, seconds: float, count: int) -> None:
        self.generation_tokens += count
        self.inter_token_latency.observe(seconds, count)
