"""Reference counts for the pages of the KV cache, and the prefix cache's index of them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..limits import RESERVED_PAGE


def root_hash(salt: str | None) -> bytes:
    """The parent hash of a first page. Its function differs, so no salt can pass for a prefix."""
    return hashlib.blake2s((salt or "").encode()).digest()


def page_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Identifies a page by all the tokens up to its end, with a collision-resistant hash."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class PagePool:
    """Every page is exactly one of: free, held by sequences, or cached and evictable."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size, RESERVED_PAGE, -1))
        self._ref_counts = [0] * (size + 1)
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

    def acquire(
        self, fresh: int, cached: Sequence[int] = (), watermark: int = 0
    ) -> list[int] | None:
        """Holds `cached` and `fresh` more pages, if that leaves `watermark` available."""
        if fresh + watermark + sum(page in self._evictable for page in cached) > self.available:
            return None
        for page in cached:
            self._evictable.pop(page, None)
        pages = [*cached, *(self._take() for _ in range(fresh))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def cache(self, page: int, key: bytes) -> None:
        """Offers a full page for reuse. If another page has the same hash, that one stays."""
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def uncache(self, pages: Sequence[int]) -> None:
        """Takes these held pages out of the prefix cache."""
        for page in pages:
            if page in self._key_by_page:
                del self._page_by_key[self._key_by_page.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a prefix is useless without its start, so that is evicted last.
        for page in reversed(pages):
            assert self._ref_counts[page] > 0
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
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
