"""The base of the writers for Messages and Responses, which stream a reply block by block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from ...engine.chat.turn import Change, Turn
from ...engine.events import Event, by_interval
from ..http.encoding import to_json
from ..http.errors import ApiError
from ..http.event_log import EventLog
from ..http.responses import Reply
from ..service import Accepted, Service
from .base import WireModel, report_ignored

Frames = Iterable[dict[str, Any]]  # each has its event's name under "type"


def named_frame(frame: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (frame["type"].encode(), to_json(frame))


class BlockWriter(ABC):
    def __init__(
        self, accepted: Accepted, service: Service, *, stream: bool, with_ids: bool
    ) -> None:
        (self.request,) = accepted.events.requests
        self.service = service
        self.turn = Turn(accepted.expected, stream=stream, keeps_events=self.request.wants_logprobs)
        self._unenforced = accepted.unenforced
        self._events, self._stream, self._with_ids = accepted.events, stream, with_ids

    @abstractmethod
    def opening(self) -> Frames: ...

    @abstractmethod
    def change(self, change: Change) -> Frames: ...

    @abstractmethod
    def closing(self) -> Frames: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def error_frames(self, error: ApiError) -> Iterable[bytes]: ...

    def reply(self, wire: WireModel, also_ignored: Iterable[str] = ()) -> Reply:
        headers = report_ignored(wire, [*also_ignored, *self._unenforced])
        return Reply(self._events, self, stream=self._stream, headers=headers)

    def body(self, log: EventLog) -> dict[str, Any]:
        for event in next(log.choices()):
            self.turn.add(event)
        return self.whole()

    def frames(self, events: list[Event]) -> Iterator[bytes]:
        for some in by_interval(events, self._events.interval):
            if self.turn.last is None:
                yield from self.encode(self.opening())
            for change in self.turn.add_all(some):
                yield from self.encode(self.change(change))

    def closing_frames(self) -> Iterator[bytes]:
        return self.encode(self.closing())

    def encode(self, frames: Frames) -> Iterator[bytes]:
        return map(named_frame, frames)

    def extras(self) -> dict[str, Any]:
        """Our extension fields, for which the protocol has none of its own."""
        extras: dict[str, Any] = {}
        if last := self.turn.last:
            extras["weight_version"] = last.weight_version
            if last.finish_reason in ("repetition", "abort"):
                extras["finish_reason"] = last.finish_reason
        if self._with_ids:
            extras |= {"prompt_token_ids": self.request.prompt, "token_ids": self.turn.token_ids}
        return extras
