"""Who holds each page of the KV cache, and which pages can be reused for a prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..limits import RESERVED_PAGE


def root_key(salt: str | None) -> bytes:
    """The parent of a first page. It has its own hash, so no salt can stand in for a prefix."""
    return hashlib.blake2s((salt or "").encode()).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by everything up to its end. The hash is one in which no collision is known."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class PagePool:
    """Every page is exactly one of: free, held by generations, or cached and evictable."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, RESERVED_PAGE, -1))
        self._holders = [0] * (size + 1)
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of `keys` from the start."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, fresh: int, cached: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Hold `cached` and `fresh` more pages, if that leaves `spare` available."""
        if fresh + spare + sum(page in self._evictable for page in cached) > self.available:
            return None
        for page in cached:
            self._evictable.pop(page, None)
        pages = [*cached, *(self._take() for _ in range(fresh))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for reuse. If its twin is cached already, that one stays."""
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def withdraw(self, pages: Sequence[int]) -> None:
        """Offer these held pages no more."""
        for page in pages:
            if page in self._key_by_page:
                del self._page_by_key[self._key_by_page.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a prefix is useless without its start, so that is evicted last.
        for page in reversed(pages):
            assert self._holders[page] > 0
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_by_page:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
