"""The front end's view of the engine's outputs: one event for each token.

Every protocol, and the Python API, is written from these events.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sampling.params import MAX_TOP_LOGPROBS
from .messages import EngineOutput, EngineRequest, logprob_bytes
from .results import FinishReason, TokenLogprob, WeightVersion

_UNPACK = {
    logprob_bytes(count): struct.Struct("f" + "if" * count).unpack
    for count in range(MAX_TOP_LOGPROBS + 1)
}


class Scores(NamedTuple):
    logprobs: tuple[float, ...]  # the token's own, and then its alternatives'
    ids: tuple[int, ...]  # of the alternatives, best first


def unpack_logprobs(packed: bytes) -> Scores:
    """Alternatives that could not be drawn are left out."""
    words = _UNPACK[len(packed)](packed)
    while len(words) > 1 and not words[-1] > -math.inf:
        words = words[:-2]
    return tuple.__new__(Scores, (words[::2], words[1::2]))


def _to_logprob(token: int, packed: bytes) -> TokenLogprob:
    (own, *others), ids = unpack_logprobs(packed)
    return TokenLogprob(token, own, dict(zip(ids, others, strict=True)))


class RequestState:
    """A submitted request, and what the engine has reported about its prompt."""

    # Hundreds of streams take turns, so each object that a token touches is a miss of the cache.
    __slots__ = (
        *("id", "prompt", "params", "index", "first_choice", "wants_logprobs"),
        *("unfinished_choices", "cached_tokens", "_prompt_logprobs", "__weakref__"),
    )

    def __init__(self, request: EngineRequest, index: int = 0) -> None:
        """`index` is its place among its group's requests, which all have the same options."""
        self.id, self.prompt, self.params = request.id, request.prompt, request.params
        self.index, self.first_choice = index, index * self.params.n
        self.wants_logprobs = self.params.top_logprobs is not None
        self.unfinished_choices = self.params.n
        self.cached_tokens = 0
        self._prompt_logprobs: bytes | None = None

    def packed_prompt_logprobs(self) -> list[bytes] | None:
        """Those of each token of the prompt. The first has none."""
        if (packed := self._prompt_logprobs) is None:
            return None
        size = logprob_bytes(self.params.prompt_logprobs)
        return [b"", *(packed[start : start + size] for start in range(0, len(packed), size))]

    def read_prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        if (packed := self.packed_prompt_logprobs()) is None:
            return None
        return [None, *map(_to_logprob, self.prompt[1:], packed[1:])]

    def to_event(self, output: EngineOutput) -> "Event":
        """Takes in one of this request's outputs."""
        _, choice, token, text, piece, offset, packed, drafted, version, prefill, ending = output
        event = Event(self, choice, token, text, piece, offset, packed, drafted, version)
        if prefill:
            self.cached_tokens, self._prompt_logprobs = prefill
        if ending:
            event.finish_reason, event.stop_reason, event.error = ending
            self.unfinished_choices -= 1
        return event


@dataclass(slots=True)
class Event:
    """One token of one choice, as in `EngineOutput`. Only a last event may lack one."""

    request: RequestState
    choice: int
    token_id: int | None = None
    text: str = ""
    piece: bytes = b""
    offset: int = 0
    packed_logprobs: bytes = b""
    drafted: bool = False
    weight_version: WeightVersion = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: Exception | None = None

    @property
    def logprob(self) -> TokenLogprob | None:
        if self.token_id is None or not self.packed_logprobs:
            return None
        return _to_logprob(self.token_id, self.packed_logprobs)


def by_choice(
    requests: Sequence[RequestState], events: Iterable[Event]
) -> dict[RequestState, list[list[Event]]]:
    grouped = {request: [[] for _ in range(request.params.n)] for request in requests}
    for event in events:
        grouped[event.request][event.choice].append(event)
    return grouped


def by_interval(events: list[Event], interval: int) -> list[list[Event]]:
    """The events that share each chunk of a stream: one, or else all that a choice has here."""
    if len(events) == 1:
        return [events]
    if interval == 1:
        return [[event] for event in events]
    grouped: dict[tuple[RequestState, int], list[Event]] = {}
    for event in events:
        grouped.setdefault((event.request, event.choice), []).append(event)
    return list(grouped.values())


def latest_version(events: Sequence[Event]) -> WeightVersion:
    """That of the weights that made the last token, among events in the order of their arrival."""
    with_tokens = (event for event in reversed(events) if event.token_id is not None)
    return next(with_tokens, events[-1]).weight_version


def has_logprobs(events: Sequence[Event]) -> bool:
    """Whether the request asked for logprobs, and all of these events' tokens have one."""
    for event in events:
        if not event.packed_logprobs and event.token_id is not None:
            return False
    return events[0].request.wants_logprobs
