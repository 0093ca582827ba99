"""Chooses a replica for a request, by the prefixes that each was sent and by their loads."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import count, takewhile
from typing import Generic, TypeVar

from ...engine.messages import EngineRequest

R = TypeVar("R", bound=Hashable)

LEAST_SLACK = 8  # in choices


class Router(Generic[R]):
    """It asks no replica what is cached. A wrong guess costs a prefill, and changes no token.

    A request goes where its longest prefix went, unless that replica is busier than the idlest by
    more than some slack. The slack is divided by the number of requests that have used the prefix.
    So a conversation stays where it is, and a system prompt that many share soon spreads.
    """

    def __init__(self, page_size: int, cached_pages: int, slots: int) -> None:
        self._page_size, self._cached_pages = page_size, cached_pages
        self._slack = max(slots // 2, LEAST_SLACK)
        # For each replica, the uses of each page that it was sent, least recently used first.
        self._uses: dict[R, OrderedDict[int, int]] = {}
        self._last_chosen: dict[R, int] = {}
        self._next_number = count(1).__next__

    def page_hashes(self, request: EngineRequest) -> list[int]:
        size, prompt, hashes = self._page_size, request.prompt, []
        last = hash((request.params.cache_salt, request.lora))
        for page in range(min(len(prompt) // size, self._cached_pages)):
            hashes.append(last := hash((last, *prompt[page * size : (page + 1) * size])))
        return hashes

    def choose(self, hashes: list[int], loads: Mapping[R, int]) -> R:
        """`loads` has the unfinished choices of each replica that could serve the request."""
        least = min(loads.values())

        def merit(replica: R) -> tuple[int, int, int]:
            uses = self._uses.setdefault(replica, OrderedDict())
            found = list(takewhile(uses.__contains__, hashes))
            slack = (self._slack + least / 2) / uses[found[-1]] if found else 0
            pages = len(found) if loads[replica] - least <= slack else -1
            return pages, -loads[replica], -self._last_chosen.get(replica, 0)

        chosen = max(loads, key=merit)
        self._last_chosen[chosen], uses = self._next_number(), self._uses[chosen]
        for page in reversed(hashes):  # as in the cache, a prefix's start is evicted last
            uses[page] = uses.pop(page, 0) + 1
        while len(uses) > self._cached_pages:
            uses.popitem(last=False)
        return chosen

    def forget(self, replica: R) -> None:
        """Is told that a replica's prefix cache is empty."""
        self._uses.pop(replica, None)
        self._last_chosen.pop(replica, None)
