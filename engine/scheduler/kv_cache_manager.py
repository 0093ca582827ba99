"""Gives sequences their pages and their recurrent state, and finds the prefixes that are cached."""

from collections import Counter

from ..limits import RESERVED_PAGE, Limits
from .page_pool import PagePool, page_hash, root_hash
from .sequence import Sequence
from .snapshots import SnapshotPool

# A chat prompt ends in a few tokens, such as "<think>\n", that the next turn's prompt lacks.
TEMPLATE_TAIL = 4


class KVCacheManager:
    """A page is cached as soon as its write is scheduled, since each layer writes before it reads.

    So the choices of one request can share their prompt within a single step. A page is cached
    under the index of its table and the hash of all tokens up to its end.
    """

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.pools = [PagePool(size) for size in limits.pool_sizes]
        self.states = (
            SnapshotPool(limits.state_entries, limits.page_size, limits.spare_entries)
            if limits.state_entries
            else None
        )
        self.prefix_caching = prefix_caching
        self._limits, self._page_size = limits, limits.page_size
        self._tables = [(table, self.pools[table.pool]) for table in limits.tables]

    @property
    def all_pools(self) -> list[PagePool]:
        return [*self.pools, self.states.pool] if self.states else self.pools

    @property
    def usage(self) -> float:
        """That of the fullest pool, which is the one that makes requests wait."""
        return max(1 - pool.available / pool.size for pool in self.all_pools)

    def begin_step(self) -> None:
        if self.states:
            self.states.begin_step()

    @property
    def is_writing_snapshots(self) -> bool:
        return bool(self.states and self.states.being_written)

    def cached_tokens(self, sequence: Sequence) -> int:
        return self._match(self._reusable_hashes(sequence))[0] * self._page_size

    def allocate(self, sequence: Sequence, running: int) -> bool:
        """Starts a waiting sequence from its longest cached prefix, if all its tokens will fit.

        Returns False, and changes nothing, unless that leaves each of `running` sequences a page in
        every table. That avoids admitting one only to preempt it. `reserve` takes the other pages.
        """
        size, length = self._page_size, len(sequence.tokens)
        hit, in_pages = self._match(hashes := self._reusable_hashes(sequence))
        chunk = min(length - hit * size, self._limits.max_num_batched_tokens)
        found, needs = [], Counter[PagePool]()
        for index, (table, pool) in enumerate(self._tables):
            first = table.first_page(hit * size, size)
            found.append(pool.match((index, each) for each in hashes[first:hit]))
            # Pages that others hold cost nothing, but a window moves off them onto pages that do.
            shared = 0 if table.window else sum(map(pool.is_held, found[-1]))
            needs[pool] += table.most_pages(length, chunk, size) - shared + running
        if any(need > pool.available for pool, need in needs.items()):
            return False
        if self.states:
            request = sequence.request
            prompt_end = (len(request.prompt) - TEMPLATE_TAIL) // size
            places = {min(in_pages, prompt_end): True} | {prompt_end: request.params.n > 1}
            wanted = {
                page * size: shared
                for page, shared in places.items()
                if page > hit and self.prefix_caching
            }
            sequence.state = self.states.allocate(hashes[hit - 1] if hit else None, wanted)
            if sequence.state is None:
                return False
        for (_, pool), pages in zip(self._tables, found, strict=True):
            pool.acquire(0, pages)
        sequence.pages = [[RESERVED_PAGE] * (hit - len(pages)) + pages for pages in found]
        sequence.num_cached_pages, sequence.num_computed_tokens = hit, hit * size
        return True

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Finds pages for its next chunk, which ends at `end`. False if a pool has too few.

        A windowed table first gives back the pages that have left its window, and takes only the
        chunk's. A full one takes those of all known tokens, so that a prompt's rest has its room.
        """
        start = sequence.num_computed_tokens
        if not self.reserve_pages(sequence, start, end):
            return False
        # With drafts in flight, the host does not know where the chunk will start.
        if self.states and sequence.state and self.prefix_caching and not sequence.drafts_in_flight:
            hashes = self._page_hashes(sequence, (end - 1) // self._page_size)
            self.states.take_snapshots(sequence.state, start, end, hashes)
        return True

    def reserve_drafts(self, sequence: Sequence, start: int, end: int, drafts: int) -> int:
        """Finds room for drafts after the chunk [start, end). Returns how many of them have it."""
        if not self.reserve_pages(sequence, start, end + drafts):
            return 0
        if self.states and sequence.state:
            return self.states.reserve_spares(sequence.state, drafts)
        return drafts

    def free_spares(self, sequence: Sequence) -> None:
        """Gives back the entries of recurrent state that its drafts held. None may be in flight."""
        if self.states and sequence.state:
            self.states.free_spares(sequence.state)

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Forgets rejected drafts. It must come before the accepted ones join `tokens`."""
        sequence.num_computed_tokens -= rejected
        if rejected and sequence.state:
            sequence.state.rewind(rejected)

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Offers the prefix cache those pages that are full, and whose tokens the host knows."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self._page_size
        if full > sequence.num_cached_pages and self.prefix_caching:
            hashes = self._page_hashes(sequence, full)
            for index, (_, pool) in enumerate(self._tables):
                for column in range(sequence.num_cached_pages, full):
                    pool.cache(sequence.pages[index][column], (index, hashes[column]))
            sequence.num_cached_pages = full

    def uncache(self, sequence: Sequence) -> None:
        """Keeps a sequence's pages and snapshots out of the prefix cache: they may hold NaN."""
        for index, (_, pool) in enumerate(self._tables):
            pool.uncache((index, each) for each in sequence.page_hashes)
        if self.states:
            self.states.pool.uncache(sequence.page_hashes)
        sequence.num_cached_pages = len(sequence.tokens)

    def reset_prefix_cache(self) -> None:
        """Running sequences keep their pages, but nobody else finds them."""
        for pool in self.all_pools:
            pool.uncache_all()

    def free(self, sequence: Sequence) -> None:
        """A step in flight may still write its pages and state, but runs before their next use."""
        self.cache_full_pages(sequence)
        for (_, pool), pages in zip(self._tables, sequence.pages, strict=True):
            pool.release([page for page in pages if page != RESERVED_PAGE])
        if self.states and sequence.state:
            self.states.free(sequence.state)
        sequence.pages, sequence.state = [], None
        sequence.num_computed_tokens = sequence.num_cached_pages = 0

    def reserve_pages(self, sequence: Sequence, start: int, end: int) -> bool:
        """As `reserve`, but it takes no snapshots, so the chunk may turn out shorter."""
        size = self._page_size
        self.cache_full_pages(sequence)
        tables = list(zip(self._tables, sequence.pages, strict=True))
        for (table, pool), pages in tables:
            column = table.first_page(start - sequence.drafts_in_flight, size) - 1
            while column >= 0 and pages[column] != RESERVED_PAGE:
                pool.release([pages[column]])
                pages[column], column = RESERVED_PAGE, column - 1
        for (table, pool), pages in tables:
            length = end if table.window else max(end, len(sequence.tokens))
            if (missing := -(-length // size) - len(pages)) > 0:
                if (fresh := pool.acquire(missing)) is None:
                    return False
                pages += fresh
        return True

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        # The token before one that is sampled or scored must be computed, for its hidden state.
        pending = sequence.pending_prompt_logprobs
        first_needed = (pending.start if pending else len(sequence.tokens)) - 1
        pages = first_needed // self._page_size if self.prefix_caching else 0
        return self._page_hashes(sequence, pages)[:pages]

    def _match(self, hashes: list[bytes]) -> tuple[int, int]:
        """Returns the longest prefix that can be reused, and the longest that full tables have.

        Both are in pages. To be reused, a prefix needs its last window and its snapshot too.
        """
        hit = len(hashes)
        for index, (table, pool) in enumerate(self._tables):
            if not table.window:
                hit = len(pool.match((index, each) for each in hashes[:hit]))
        in_pages = hit
        while hit and (shorter := self._before_a_gap(hashes, hit)) is not None:
            hit = shorter
        return hit, in_pages

    def _before_a_gap(self, hashes: list[bytes], hit: int) -> int | None:
        """The next prefix to try if that of `hit` pages lacks something, or else None."""
        if self.states and hashes[hit - 1] not in self.states.pool:
            return hit - 1
        for index, (table, pool) in enumerate(self._tables):
            if table.window:
                for column in range(table.first_page(hit * self._page_size, self._page_size), hit):
                    if (index, hashes[column]) not in pool:
                        return column
        return None

    def _page_hashes(self, sequence: Sequence, at_least: int) -> list[bytes]:
        hashes, size = sequence.page_hashes, self._page_size
        for index in range(len(hashes), at_least):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            parent = hashes[-1] if hashes else _root_hash(sequence)
            hashes.append(page_hash(parent, tokens))
        return hashes


def _root_hash(sequence: Sequence) -> bytes:
    salt, adapter = sequence.request.params.cache_salt, sequence.request.adapter
    return root_hash(salt, sequence.is_long, adapter.id if adapter else 0)
