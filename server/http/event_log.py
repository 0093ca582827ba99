"""Holds the events of a reply that is sent whole, until its last choice has ended."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import fields
from operator import attrgetter

from ...engine.events import Event, RequestState
from ...engine.results import WeightVersion

PACKED_EVENTS = 128
_fields_of = attrgetter(*(field.name for field in fields(Event)[1:]))


class EventLog:
    """It packs them, since millions of objects would make each garbage collection a stall."""

    def __init__(self, requests: Sequence[RequestState]) -> None:
        self._requests = requests
        self._loose: dict[tuple[RequestState, int], list[Event]] = {}
        self._packed: dict[tuple[RequestState, int], list[bytes]] = {}
        self.weight_version: WeightVersion | None = None  # that of the last token

    def add(self, events: list[Event]) -> None:
        for event in events:
            if event.token_id is not None or self.weight_version is None:
                self.weight_version = event.weight_version
            key = event.request, event.choice
            (own := self._loose.setdefault(key, [])).append(event)
            if event.finish_reason or len(own) == PACKED_EVENTS:
                rows = list(map(_fields_of, self._loose.pop(key)))
                self._packed.setdefault(key, []).append(pickle.dumps(rows))

    def choices(self) -> Iterator[list[Event]]:
        """Yields each choice's events once, in the order of the prompts."""
        for request in self._requests:
            for choice in range(request.params.n):
                packs = self._packed.pop((request, choice))
                yield [Event(request, *row) for pack in packs for row in pickle.loads(pack)]
