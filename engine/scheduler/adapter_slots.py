"""Decides which adapters are on the devices. Any number may be loaded on the host."""

from collections import Counter

from ..adapter import NO_ADAPTER, Adapter


class AdapterSlots:
    """A slot is held while a running sequence uses it, and keeps its adapter until it is needed."""

    def __init__(self, count: int) -> None:
        # The id of the adapter in each slot, least recently used first.
        self._contents: dict[int, int | None] = dict.fromkeys(range(count))
        self._users = Counter[int]()

    @property
    def least_recent(self) -> int:
        return next(iter(self._contents))

    def find(self, adapter: Adapter | None) -> int | None:
        """The slot that a sequence with this adapter would get, or None if it must wait."""
        if adapter is None:
            return NO_ADAPTER
        own = (slot for slot, held in self._contents.items() if held == adapter.id)
        return next(own, next((slot for slot in self._contents if not self._users[slot]), None))

    def acquire(self, slot: int, adapter: Adapter) -> bool:
        """Holds the slot that `find` gave. Returns whether the adapter must be written there."""
        previous = self._contents.pop(slot)
        self._contents[slot] = adapter.id
        self._users[slot] += 1
        return previous != adapter.id

    def release(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self._users[slot] -= 1

    def clear(self) -> None:
        """Forgets what the slots hold. No sequence may be running."""
        self._contents = dict.fromkeys(self._contents)
