"""The front end's view of the engine's outputs: one event for each token.

Every protocol, and the Python API, is written from these events.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .messages import EngineOutput, EngineRequest
from .results import FinishReason, TokenLogprob, WeightVersion


class RequestState:
    """A submitted request, and what the engine has reported about its prompt."""

    def __init__(self, request: EngineRequest) -> None:
        self.id, self.prompt, self.params = request.id, request.prompt, request.params
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob | None] | None = None

    def to_events(self, output: EngineOutput) -> "list[Event]":
        """Takes in one of this request's outputs. One with no token gives one event."""
        if output.prefill is not None:
            self.cached_tokens, self.prompt_logprobs = output.prefill
        choice, version = output.choice, output.weight_version
        events = [
            Event(self, choice, t.id, t.text, t.piece, t.offset, t.logprob, t.drafted, version)
            for t in output.tokens
        ] or [Event(self, choice, weight_version=version)]
        if output.finish_reason:
            last = events[-1]
            last.text += output.final_text
            last.finish_reason, last.stop_reason = output.finish_reason, output.stop_reason
            last.error = output.error
        return events


@dataclass(slots=True)
class Event:
    """One token of one choice, with the fields of `OutputToken`. Only a last event may lack one."""

    request: RequestState
    choice: int
    token_id: int | None = None
    text: str = ""
    piece: bytes = b""
    offset: int = 0
    logprob: TokenLogprob | None = None
    drafted: bool = False
    weight_version: WeightVersion = 0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: Exception | None = None


def by_choice(
    requests: Sequence[RequestState], events: Iterable[Event]
) -> dict[RequestState, list[list[Event]]]:
    grouped = {request: [[] for _ in range(request.params.n)] for request in requests}
    for event in events:
        grouped[event.request][event.choice].append(event)
    return grouped


def latest_version(events: Sequence[Event]) -> WeightVersion:
    """That of the weights that made the last token, among events in the order of their arrival."""
    with_tokens = (event for event in reversed(events) if event.token_id is not None)
    return next(with_tokens, events[-1]).weight_version


def has_logprobs(events: Sequence[Event]) -> bool:
    """Whether the request asked for logprobs, and all of these events' tokens have one."""
    return events[0].request.params.top_logprobs is not None and all(
        event.logprob is not None or event.token_id is None for event in events
    )
