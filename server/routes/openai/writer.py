"""The envelope that chat and legacy completions share: ids, choices, usage and frames."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from ....engine.events import Event, RequestState, by_choice, latest_version
from ....engine.stream import EventStream
from ...http.errors import ApiError, error_body
from ...http.responses import DONE, Reply, data_frame
from ...protocol.base import report_ignored
from ...service import Service
from .body import OpenAIBody
from .logprobs import TokenNames, prompt_logprobs


class OpenAIWriter(ABC):
    """A chunk and a whole choice come from the same code, so joined chunks equal the whole."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]
    lead_in: ClassVar[dict[str, Any]] = {}  # a chunk that goes just ahead of a choice's first token

    def __init__(self, wire: OpenAIBody, events: EventStream, service: Service) -> None:
        self.wire = wire
        self.token_names = TokenNames(service.tokenizer)
        self._events = events
        self.or_null = service.logprobs_or_null
        self.prompt_index = {request: index for index, request in enumerate(events.requests)}
        self._started: set[int] = set()
        self._output_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if wire.stream else self.body_object,
            "created": int(time.time()),
            "model": wire.model or service.names[0],
        }

    @abstractmethod
    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        """Writes the route's own fields of a choice. `first` is true if `events` open it."""

    def opening(self) -> dict[str, Any]:
        """What the route adds at the top level of the body, or of the first chunk."""
        return {}

    def reply(self, also_ignored: Iterable[str] = ()) -> Reply:
        headers = report_ignored(self.wire, also_ignored)
        return Reply(self._events, self, stream=bool(self.wire.stream), headers=headers)

    def body(self, events: list[Event]) -> dict[str, Any]:
        grouped = by_choice(self._events.requests, events)
        choices = [self._choice(each) for choices in grouped.values() for each in choices]
        version = {"weight_version": latest_version(events)}
        return {
            **self._head,
            "choices": choices,
            "usage": self._usage(),
            **self.opening(),
            **version,
        }

    def frames(self, events: list[Event]) -> Iterator[str]:
        usage = {"usage": None} if self.wire.include_usage else {}
        for event in events:
            opening = {} if self._started else self.opening()
            index = self._index(event)
            if self.lead_in and index not in self._started:
                choice = {"index": index, **self.lead_in, "finish_reason": None}
                yield data_frame({**self._head, "choices": [choice], **usage, **opening})
                opening = {}
            frame = {**self._head, "choices": [self._choice([event])], **usage, **opening}
            if event.finish_reason:
                frame["weight_version"] = event.weight_version
            yield data_frame(frame)

    def closing_frames(self) -> Iterator[str]:
        if self.wire.include_usage:
            yield data_frame({**self._head, "choices": [], "usage": self._usage()})
        yield DONE

    def error_frames(self, error: ApiError) -> list[str]:
        return [data_frame(error_body(error)), DONE]

    def prompt_fields(self, request: RequestState) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.wire.return_token_ids:
            fields["prompt_token_ids"] = request.prompt
        if (alternatives := self.wire.prompt_logprobs) is not None:
            scored = request.read_prompt_logprobs()
            fields["prompt_logprobs"] = scored and self.or_null(
                lambda: prompt_logprobs(scored, alternatives, self.token_names)
            )
        return fields

    def _index(self, event: Event) -> int:
        return self.prompt_index[event.request] * event.request.params.n + event.choice

    def _choice(self, events: list[Event]) -> dict[str, Any]:
        last = events[-1]
        index = self._index(last)
        first = index not in self._started
        self._started.add(index)
        token_ids = [event.token_id for event in events if event.token_id is not None]
        self._output_tokens += len(token_ids)
        choice = {"index": index, "finish_reason": last.finish_reason} | self.content(events, first)
        if last.finish_reason:
            choice["stop_reason"], choice["weight_version"] = last.stop_reason, last.weight_version
        if self.wire.return_token_ids:
            choice["token_ids"] = token_ids
        if self.wire.return_drafted:
            choice["drafted"] = [event.drafted for event in events if event.token_id is not None]
        return choice

    def _usage(self) -> dict[str, Any]:
        requests = self._events.requests
        prompt_tokens = sum(len(request.prompt) for request in requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in requests)},
        }
