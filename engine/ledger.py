"""Keeps count of the requests that an `EngineClient` has accepted, and hands out their outputs."""

import random
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .client import Sink
from .messages import Ending, EngineOutput, EngineRequest, RequestId


class _Entry(NamedTuple):
    sink: Sink
    choices: set[int]  # those that are unfinished
    group: RequestId | None
    owner: Hashable


class Ledger:
    """Any thread may call it, so choices can be failed even while their engine is stuck.

    A client with several engines names each request's `owner`.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.lock = threading.RLock()
        self._seeds = None if seed is None else random.Random(seed)
        self._entries: dict[RequestId, _Entry] = {}
        self._groups = Counter[RequestId | None]()
        self.choices_of = Counter[Hashable]()

    @property
    def unfinished(self) -> dict[str, int]:
        """The fields of `EngineStats` that only a ledger knows."""
        with self.lock:
            choices = self.choices_of.total()
            return {"unfinished_groups": len(self._groups), "unfinished_choices": choices}

    def stamp(self, requests: Sequence[EngineRequest]) -> list[EngineRequest]:
        """Makes the requests one group, unless they have one.

        With `--seed`, those that have no seed take the next of one sequence, as they arrive.
        """
        stamped = []
        for request in requests:
            if request.group is None:
                prepared = request.prepared
                if self._seeds is not None and request.params.seed is None:
                    prepared = prepared.with_default_seed(self._seeds.getrandbits(63))
                request = replace(request, prepared=prepared, group=requests[0].id)
            stamped.append(request)
        return stamped

    def open(self, request: EngineRequest, sink: Sink, owner: Hashable = None) -> None:
        with self.lock:
            choices = request.params.n
            self._entries[request.id] = _Entry(sink, set(range(choices)), request.group, owner)
            self._groups[request.group] += 1
            self.choices_of[owner] += choices

    def close(self, request_ids: Iterable[RequestId]) -> dict[Hashable, list[RequestId]]:
        """Forgets requests, which then get no output. Returns those that were open, by owner."""
        closed = defaultdict[Hashable, list[RequestId]](list)
        with self.lock:
            for request_id in request_ids:
                if entry := self._entries.pop(request_id, None):
                    closed[entry.owner].append(request_id)
                    self.choices_of[entry.owner] -= len(entry.choices)
                    self._groups[entry.group] -= 1
                    if not self._groups[entry.group]:
                        del self._groups[entry.group]
        return closed

    def deliver(self, outputs: Iterable[EngineOutput]) -> None:
        by_sink = defaultdict[Sink, list[EngineOutput]](list)
        with self.lock:
            for output in outputs:
                if (entry := self._entries.get(output.request_id)) is None:
                    continue
                by_sink[entry.sink].append(output)
                if output.ending:
                    entry.choices.remove(output.choice)
                    self.choices_of[entry.owner] -= 1
                    if not entry.choices:
                        self.close([output.request_id])
            for sink, own in by_sink.items():
                sink(own)

    def move(self, request_id: RequestId, owner: Hashable) -> bool:
        """Gives a request another owner. Returns False if it is no longer open."""
        with self.lock:
            if entry := self._entries.get(request_id):
                self._entries[request_id] = entry._replace(owner=owner)
                self.choices_of[entry.owner] -= len(entry.choices)
                self.choices_of[owner] += len(entry.choices)
        return entry is not None

    def fail(self, error: Exception, owner: Hashable = None) -> int:
        """Ends all of an owner's choices, and returns their number."""
        with self.lock:
            ids = [key for key, entry in self._entries.items() if entry.owner == owner]
            return self.fail_these(ids, error)

    def fail_these(self, request_ids: Iterable[RequestId], error: Exception) -> int:
        with self.lock:
            outputs = [
                EngineOutput(request_id, choice, ending=Ending("error", error=error))
                for request_id in request_ids
                if (entry := self._entries.get(request_id))
                for choice in sorted(entry.choices)
            ]
            self.deliver(outputs)
        return len(outputs)
