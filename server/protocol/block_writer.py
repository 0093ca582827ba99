"""The base of the writers for Messages and Responses, which stream a reply block by block."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from ...engine.chat.turn import Change, Turn
from ...engine.events import Event
from ..http.errors import ApiError
from ..http.responses import Reply, to_json
from ..service import Accepted, Service
from .base import WireModel, report_ignored

Frames = Iterable[dict[str, Any]]  # each has its event's name under "type"


class BlockWriter(ABC):
    def __init__(
        self, accepted: Accepted, service: Service, *, stream: bool, with_ids: bool
    ) -> None:
        (self.request,) = accepted.events.requests
        self.service = service
        self.turn = Turn(accepted.expected, stream=stream)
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
    def error_frames(self, error: ApiError) -> Iterable[str]: ...

    def reply(self, wire: WireModel, also_ignored: Iterable[str] = ()) -> Reply:
        headers = report_ignored(wire, [*also_ignored, *self._unenforced])
        return Reply(self._events, self, stream=self._stream, headers=headers)

    def body(self, events: list[Event]) -> dict[str, Any]:
        for event in events:
            self.turn.add(event)
        return self.whole()

    def frames(self, events: list[Event]) -> Iterator[str]:
        for event in events:
            if self.turn.last is None:
                yield from self.encode(self.opening())
            for change in self.turn.add(event):
                yield from self.encode(self.change(change))

    def closing_frames(self) -> Iterator[str]:
        return self.encode(self.closing())

    def encode(self, frames: Frames) -> Iterator[str]:
        return (f"event: {frame['type']}\ndata: {to_json(frame)}\n\n" for frame in frames)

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
