"""The envelope that chat and legacy completions share: ids, choices, usage and frames."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from ....engine.events import Event, RequestState, by_interval
from ....engine.stream import EventStream
from ...http.encoding import lean_list, to_json
from ...http.errors import ApiError, error_body
from ...http.event_log import EventLog
from ...http.responses import DONE, Reply, data_frame
from ...protocol.base import report_ignored
from ...service import Service
from .body import OpenAIBody
from .logprobs import prompt_logprobs, token_names


class OpenAIWriter(ABC):
    """A chunk and a whole choice come from the same code, so joined chunks equal the whole."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]
    lead_in: ClassVar[dict[str, Any]] = {}  # a chunk that goes just ahead of a choice's first token

    def __init__(self, wire: OpenAIBody, events: EventStream, service: Service) -> None:
        self.wire = wire
        self.token_names = token_names(service.tokenizer)
        self._events = events
        self.or_null = service.logprobs_or_null
        self.requests = events.requests
        self._started = 0  # a bit for each choice
        self._led_in = 0
        self._output_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if wire.stream else self.body_object,
            "created": int(time.time()),
            "model": wire.model or service.names[0],
        }
        if wire.stream and wire.include_usage:
            self._head["usage"] = None
        self._chunk_start = b'data: %b,"choices":[' % to_json(self._head)[:-1]
        self._adds_ids, self._adds_drafted = wire.return_token_ids, wire.return_drafted

    @abstractmethod
    def content(self, events: list[Event], first: bool) -> dict[str, Any]:
        """Writes the route's own fields of a choice. `first` is true if `events` open it."""

    def opening(self) -> dict[str, Any]:
        """What the route adds at the top level of the body, or of the first chunk."""
        return {}

    def reply(self, also_ignored: Iterable[str] = ()) -> Reply:
        headers = report_ignored(self.wire, also_ignored)
        return Reply(self._events, self, stream=bool(self.wire.stream), headers=headers)

    def body(self, log: EventLog) -> dict[str, Any]:
        choices = lean_list(map(self._choice, log.choices()), at_once=1)
        ending = {**self.opening(), "weight_version": log.weight_version}
        return {**self._head, "choices": choices, "usage": self._usage(), **ending}

    def frames(self, events: list[Event]) -> Iterator[bytes]:
        for some in by_interval(events, self._events.interval):
            last, fields = some[-1], None if self._started else self.opening()
            # The openai SDK needs choices to open in order, though they may start in any.
            while self.lead_in and self._led_in <= last.choice:
                choice = {"index": self._led_in, **self.lead_in, "finish_reason": None}
                yield self._chunk(choice, fields)
                fields, self._led_in = None, self._led_in + 1
            if last.finish_reason:
                fields = {**(fields or {}), "weight_version": last.weight_version}
            yield self._chunk(self._choice(some), fields)

    def closing_frames(self) -> Iterator[bytes]:
        if self.wire.include_usage:
            yield data_frame({**self._head, "choices": [], "usage": self._usage()})
        yield DONE

    def error_frames(self, error: ApiError) -> list[bytes]:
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

    def _chunk(self, choice: dict[str, Any], fields: dict[str, Any] | None) -> bytes:
        """`fields` go at its top level."""
        end = b"," + to_json(fields)[1:] if fields else b"}"
        return b"%b%b]%b\n\n" % (self._chunk_start, to_json(choice), end)

    def _choice(self, events: list[Event]) -> dict[str, Any]:
        last = events[-1]
        index = last.request.first_choice + last.choice
        first, self._started = not self._started >> index & 1, self._started | 1 << index
        choice = {"index": index, "finish_reason": last.finish_reason}
        choice |= self.content(events, first)
        if last.finish_reason:
            choice["stop_reason"], choice["weight_version"] = last.stop_reason, last.weight_version
            events = events[:-1] if last.token_id is None else events
        self._output_tokens += len(events)
        if self._adds_ids:
            choice["token_ids"] = [event.token_id for event in events]
        if self._adds_drafted:
            choice["drafted"] = [event.drafted for event in events]
        return choice

    def _usage(self) -> dict[str, Any]:
        requests = self.requests
        prompt_tokens = sum(len(request.prompt) for request in requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in requests)},
        }
