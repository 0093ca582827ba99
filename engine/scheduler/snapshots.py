"""Gives sequences their entries of recurrent state, and keeps snapshots of it for the prefix cache.

A recurrent state cannot be rewound, so a prefix can be reused only where a snapshot was taken.
Snapshots are large, so a sequence takes them at three page boundaries at most:

- Near the end of its prompt, for its other choices, and for a next turn that drops its reasoning.
- Where its prompt leaves the cached pages. Prompts branch there, as after a shared system prompt.
- The last one that it has passed, for a next turn that keeps its output, and against preemption.
"""

from dataclasses import dataclass, field

from ..limits import RESERVED_PAGE
from .page_pool import PagePool


@dataclass
class StateEntries:
    """One running sequence's use of the pool."""

    own: int  # its last token of each step writes here; nobody else holds it, and it is not cached
    source: int  # its next chunk starts from here; the reserved entry stands for zeros
    wanted: list[int]  # the lengths at which it takes a snapshot that lasts
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # this step's (length, entry)
    latest: bytes | None = None  # the hash of its snapshot at the last boundary that it passed


class SnapshotPool:
    """Entries that a step reads or writes stay held until the next step is scheduled."""

    def __init__(self, size: int, page_size: int) -> None:
        self.pool, self._page_size = PagePool(size), page_size
        self._step_entries: list[int] = []
        self._step_users: list[StateEntries] = []
        self._being_written: set[bytes] = set()

    def begin_step(self) -> None:
        self.pool.release(self._step_entries)
        for entries in self._step_users:
            entries.source, entries.snapshots = entries.own, []
        self._step_entries, self._step_users, self._being_written = [], [], set()

    def allocate(self, page_hash: bytes | None, wanted: list[int]) -> StateEntries | None:
        """Start a sequence from the snapshot under `page_hash`, or from zeros.

        Returns None if it must wait: for an entry, or for this step to write that snapshot.
        """
        if page_hash in self._being_written:
            return None
        found = self.pool.match([page_hash] if page_hash else [])
        if (held := self.pool.acquire(1, found)) is None:
            return None
        entries = StateEntries(held[-1], found[0] if found else RESERVED_PAGE, wanted)
        self._step_entries += found
        self._step_users.append(entries)
        return entries

    def take_snapshots(
        self, entries: StateEntries, start: int, end: int, page_hashes: list[bytes]
    ) -> None:
        """Arrange those of the chunk [start, end), as far as entries are available."""
        size = self._page_size
        if start % size == 0 and entries.source == entries.own:
            self._leave_behind(entries, page_hashes[start // size - 1], start in entries.wanted)
        for length in entries.wanted:
            if start < length < end and (entry := self._entry_for(page_hashes[length // size - 1])):
                self.pool.cache(entry, page_hash := page_hashes[length // size - 1])
                self._being_written.add(page_hash)
                self._step_entries.append(entry)
                self._step_users.append(entries)
                entries.snapshots.append((length, entry))

    def _leave_behind(self, entries: StateEntries, page_hash: bytes, lasts: bool) -> None:
        """Make the sequence's own entry a snapshot, and write to another. Nothing is copied."""
        if entries.latest:
            self.pool.uncache([entries.latest])
            entries.latest = None
        if entry := self._entry_for(page_hash):
            self.pool.cache(entries.own, page_hash)
            self._step_entries.append(entries.own)
            self._step_users.append(entries)
            entries.own, entries.latest = entry, None if lasts else page_hash

    def _entry_for(self, page_hash: bytes) -> int | None:
        """Hold an entry for a new snapshot, unless that snapshot exists or none is available."""
        return None if page_hash in self.pool else (self.pool.acquire(1) or [None])[0]
