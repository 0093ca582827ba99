"""Reference counts for the pages of the KV cache, and the prefix cache's index of them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from ..limits import RESERVED_PAGE


def root_hash(salt: str | None, is_long: bool, adapter_id: int = 0) -> bytes:
    """The parent hash of a first page. Its function differs, so no salt can pass for a prefix."""
    return hashlib.blake2s(
        bytes([is_long]) + adapter_id.to_bytes(8) + (salt or "").encode()
    ).digest()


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
        self._page_by_key: dict[Hashable, int] = {}
        self._key_by_page: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._page_by_key

    def is_held(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def match(self, keys: Iterable[Hashable]) -> list[int]:
        """The cached pages for the longest run of `keys` from the start."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, fresh: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Holds `cached` and `fresh` more pages, if that many are available."""
        if fresh + sum(page in self._evictable for page in cached) > self.available:
            return None
        for page in cached:
            self._evictable.pop(page, None)
        pages = [*cached, *(self._take() for _ in range(fresh))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def cache(self, page: int, key: Hashable) -> None:
        """Offers a full page for reuse. Another with that key stays, but only if it is held."""
        if self._page_by_key.get(key) in self._evictable:  # it would be evicted sooner than this
            self.uncache([key])
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def uncache(self, keys: Iterable[Hashable]) -> None:
        """Takes these out of the prefix cache, where they are in it."""
        for key in keys:
            if (page := self._page_by_key.pop(key, None)) is not None:
                del self._key_by_page[page]
                if page in self._evictable:
                    del self._evictable[page]
                    self._free.append(page)

    def uncache_all(self) -> None:
        self.uncache(list(self._page_by_key))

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
