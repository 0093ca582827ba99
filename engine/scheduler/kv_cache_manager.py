"""Gives sequences their pages of the KV cache, and finds the prefixes that are cached already."""

from ..limits import Limits
from .page_pool import PagePool, page_hash, root_hash
from .sequence import Sequence


class KVCacheManager:
    """A page is cached as soon as its write is scheduled, since each layer writes before it reads.

    So the choices of one request can share their prompt within a single step.
    """

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_pages)
        self.prefix_caching = prefix_caching
        self._limits, self._page_size = limits, limits.page_size

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.size

    def allocate(self, sequence: Sequence, watermark: int) -> bool:
        """Finds pages for all of a waiting sequence's tokens, reusing its longest cached prefix.

        Returns False, and changes nothing, if that would leave fewer than `watermark` available.
        """
        length = len(sequence.tokens)
        # The token before one that is sampled or scored must be computed, for its hidden state.
        pending = sequence.pending_prompt_logprobs
        first_needed = (pending.start if pending else length) - 1
        reusable = first_needed // self._page_size if self.prefix_caching else 0
        cached = self.pool.match(self._page_hashes(sequence, reusable)[:reusable])
        fresh = self._limits.pages_for(length) - len(cached)
        if (pages := self.pool.acquire(fresh, cached, watermark)) is None:
            return False
        sequence.pages, sequence.num_cached_pages = pages, len(cached)
        sequence.num_computed_tokens = len(cached) * self._page_size
        return True

    def append_page(self, sequence: Sequence) -> bool:
        pages = self.pool.acquire(1) or []
        sequence.pages += pages
        return bool(pages)

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Offers the prefix cache those pages that are full, and whose tokens the host knows."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self._page_size
        if full > sequence.num_cached_pages and self.prefix_caching:
            hashes = self._page_hashes(sequence, full)
            for index in range(sequence.num_cached_pages, full):
                self.pool.cache(sequence.pages[index], hashes[index])
            sequence.num_cached_pages = full

    def uncache(self, sequence: Sequence) -> None:
        """Keeps a sequence's pages out of the prefix cache, because they may hold NaN."""
        self.pool.uncache(sequence.pages)
        sequence.num_cached_pages = len(sequence.pages)

    def free(self, sequence: Sequence) -> None:
        """A step in flight may still write these pages, but it runs before their next use."""
        self.cache_full_pages(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.num_computed_tokens = sequence.num_cached_pages = 0

    def _page_hashes(self, sequence: Sequence, at_least: int) -> list[bytes]:
        hashes, size = sequence.page_hashes, self._page_size
        for index in range(len(hashes), at_least):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            parent = hashes[-1] if hashes else root_hash(sequence.request.params.cache_salt)
            hashes.append(page_hash(parent, tokens))
        return hashes
