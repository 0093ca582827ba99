"""Gives sequences their entries of recurrent state, and keeps snapshots of it for the prefix cache.

A recurrent state cannot be rewound, so a prefix can be reused only where a snapshot was taken.
Snapshots are large, so a sequence leaves at most three, each at a page boundary:

- Near the end of its prompt, for its other choices, and for a next turn that drops its reasoning.
- Where its prompt leaves the cached pages. Prompts branch there, as after a shared system prompt.
- The last at which a step of its began, for a next turn that keeps its output, and for preemption.
"""

from dataclasses import dataclass, field

from ..limits import RESERVED_PAGE
from .page_pool import PagePool

PINNED_ONE_IN = 8


@dataclass
class StateEntries:
    """One running sequence's use of the pool."""

    own: int  # its last token of each step writes here; nobody else holds it, and it is not cached
    source: int  # its next chunk starts from here; the reserved entry stands for zeros
    # The lengths at which it takes a snapshot that lasts, and whether others will surely read it.
    wanted: dict[int, bool]
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # this step's (length, entry)
    latest: bytes | None = None  # the hash of its snapshot at the last boundary that it passed
    # A step's last `drafts` tokens may be rejected. So the state that n of them have yet to change
    # goes to `spares[n - 1]`, which changes places with `own` if n are rejected.
    spares: list[int] = field(default_factory=list)
    drafts: int = 0

    def rewind(self, rejected: int) -> None:
        self.own, self.spares[rejected - 1] = self.spares[rejected - 1], self.own
        self.source = self.own


class SnapshotPool:
    """Entries that a step reads or writes stay held until the next step is scheduled.

    A busy engine would give every entry to a request, or to a snapshot that is never read. So the
    pool itself holds the last few snapshots that were reused, or that are about to be.
    """

    def __init__(self, size: int, page_size: int, most_spares: int = 0) -> None:
        self.pool, self._page_size = PagePool(size), page_size
        self._step_entries: list[int] = []
        self._step_users: list[StateEntries] = []
        self.being_written: set[bytes] = set()
        self._pinned: dict[int, None] = {}  # least recently used first
        self._most_pinned = min(max(1, size // PINNED_ONE_IN), size - 2)
        self._sequences = 0
        self._spares_left = most_spares

    def begin_step(self) -> None:
        self.pool.release(self._step_entries)
        for entries in self._step_users:
            entries.source, entries.snapshots, entries.drafts = entries.own, [], 0
        self._step_entries, self._step_users, self.being_written = [], [], set()

    def allocate(self, page_hash: bytes | None, wanted: dict[int, bool]) -> StateEntries | None:
        """Start a sequence from the snapshot under `page_hash`, or from zeros.

        Returns None if it must wait: for entries, or for this step to write that snapshot.
        """
        found = self.pool.match([page_hash] if page_hash else [])
        needed = 1 + any(wanted.values()) * bool(self._sequences)
        if page_hash in self.being_written or needed > self.pool.available:
            return None
        if (held := self.pool.acquire(1, found)) is None:
            return None
        entries = StateEntries(held[-1], found[0] if found else RESERVED_PAGE, wanted)
        for entry in found:
            self._pin(entry)
        self._step_entries += found
        self._step_users.append(entries)
        self._sequences += 1
        return entries

    def reserve_spares(self, entries: StateEntries, drafts: int) -> int:
        """Hold an entry for each of this step's drafts. Returns how many of them have one."""
        missing = max(min(drafts - len(entries.spares), self.pool.available, self._spares_left), 0)
        entries.spares += self.pool.acquire(missing) or []
        self._spares_left -= missing
        entries.drafts = min(drafts, len(entries.spares))
        self._step_users.append(entries)
        return entries.drafts

    def free_spares(self, entries: StateEntries) -> None:
        self.pool.release(entries.spares)
        self._spares_left += len(entries.spares)
        entries.spares = []

    def free(self, entries: StateEntries) -> None:
        self.free_spares(entries)
        self.pool.release([entries.own])
        self._sequences -= 1
        if not self._sequences:  # an idle engine holds nothing
            self.begin_step()
            self.pool.release(list(self._pinned)[::-1])
            self._pinned.clear()

    def take_snapshots(
        self, entries: StateEntries, start: int, end: int, page_hashes: list[bytes]
    ) -> None:
        """Arrange those of the chunk [start, end), as far as entries are available."""
        size = self._page_size
        if start % size == 0 and entries.source == entries.own:
            self._leave_behind(entries, page_hashes[start // size - 1], entries.wanted.get(start))
        for length, shared in entries.wanted.items():
            if start < length < end and (entry := self._entry_for(page_hashes[length // size - 1])):
                self.pool.cache(entry, page_hash := page_hashes[length // size - 1])
                self.being_written.add(page_hash)
                self._step_entries.append(entry)
                self._step_users.append(entries)
                entries.snapshots.append((length, entry))
                if shared:
                    self._pin(entry)

    def _leave_behind(self, entries: StateEntries, page_hash: bytes, shared: bool | None) -> None:
        """Make the sequence's own entry a snapshot, and write to another. Nothing is copied.

        `shared` is as in `wanted`, or None for a snapshot that lasts only until the next one.
        """
        if entries.latest and self._pinned.keys().isdisjoint(self.pool.match([entries.latest])):
            self.pool.uncache([entries.latest])
        entries.latest = None
        if entry := self._entry_for(page_hash):
            self.pool.cache(entries.own, page_hash)
            if shared:
                self._pin(entries.own)
            self._step_entries.append(entries.own)
            self._step_users.append(entries)
            entries.own, entries.latest = entry, page_hash if shared is None else None

    def _pin(self, entry: int) -> None:
        if entry not in self._pinned:
            self.pool.acquire(0, [entry])
        self._pinned[entry] = self._pinned.pop(entry, None)
        if len(self._pinned) > self._most_pinned:
            del self._pinned[oldest := next(iter(self._pinned))]
            self.pool.release([oldest])

    def _entry_for(self, page_hash: bytes) -> int | None:
        """Hold an entry for a new snapshot, unless that snapshot exists or none is available."""
        return None if page_hash in self.pool else (self.pool.acquire(1) or [None])[0]
