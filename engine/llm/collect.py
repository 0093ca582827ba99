"""Gathers a call's events into its results, and shows its progress meanwhile."""

import time
from collections.abc import Sequence
from typing import Any, Self

from tqdm.auto import tqdm

from ..chat.parser import ReplyFormat
from ..errors import EngineStoppedError
from ..events import Event, RequestState, by_choice, has_logprobs, latest_version
from ..results import Choice, Result
from .chat import write_message

LONG_CALL_SECONDS = 2


class Collector:
    """With `use_tqdm=None`, a bar appears only on a terminal, and once the call has proved long."""

    def __init__(self, requests: Sequence[RequestState], use_tqdm: bool | None) -> None:
        self._requests, self._events = requests, list[Event]()
        self._started = time.monotonic()
        self._bar = tqdm(
            desc="Generating",
            total=sum(request.params.n for request in requests),
            unit="choice",
            miniters=0,  # it shows new tokens too, while no choice ends
            delay=0 if use_tqdm else LONG_CALL_SECONDS,
            disable=None if use_tqdm is None else not use_tqdm,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def add(self, events: list[Event]) -> None:
        self._events += events
        if not self._bar.disable:
            rate = len(self._events) / (time.monotonic() - self._started)
            self._bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            self._bar.update(sum(event.finish_reason is not None for event in events))

    def results(self, formats: Sequence[ReplyFormat] = ()) -> list[Result]:
        """With `formats`, one for each request, each choice is also parsed as a chat's reply."""
        expected = dict(zip(self._requests, formats, strict=False))
        own: dict[RequestState, list[Event]] = {request: [] for request in self._requests}
        for event in self._events:
            own[event.request].append(event)
        return [
            Result(
                prompt_token_ids=request.prompt,
                prompt_logprobs=request.read_prompt_logprobs(),
                cached_tokens=request.cached_tokens,
                choices=[_to_choice(events, expected.get(request)) for events in choices],
                weight_version=latest_version(own[request]),
            )
            for request, choices in by_choice(self._requests, self._events).items()
        ]


def _to_choice(events: list[Event], expected: ReplyFormat | None) -> Choice:
    fields = choice_fields(events)
    if expected is not None and fields["error"] is None:
        fields["message"] = write_message(events, expected)
    return Choice(**fields)


def choice_fields(events: list[Event]) -> dict[str, Any]:
    last = events[-1]
    if isinstance(last.error, EngineStoppedError):
        raise last.error
    return {
        "index": last.choice,
        "text": "".join(event.text for event in events),
        "token_ids": [event.token_id for event in events if event.token_id is not None],
        "logprobs": [own for e in events if (own := e.logprob)] if has_logprobs(events) else None,
        "finish_reason": last.finish_reason,
        "stop_reason": last.stop_reason,
        "error": last.error and str(last.error),
        "weight_version": last.weight_version,
    }
