"""Decides whose turn it is: who starts next, and who gives way."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Iterator
from itertools import count

from .sequence import Sequence

MOST_OVERTAKES = 64
MOST_FALSE_STARTS = 4

# A sequence's priority, and how many of its group come before it. The lower, the better its claim.
Standing = tuple[float, int]
# A group's priority, its running sequences or its next one's length, its turn, and the group.
Place = tuple[int, int, int, "Group"]


class Group:
    """The sequences of one client's request: all choices of all its prompts, at one priority."""

    def __init__(self, priority: int, turn: int) -> None:
        self.priority, self.turn = priority, turn
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, int] = {}  # with its number of admission; oldest first
        self.places: list[Place | None] = [None, None]  # its entry in each of the line's orders


class Line:
    """Slots are shared among groups. The most urgent go first, then those with the fewest running.

    Nothing starves. Once the group that has waited longest with nothing running has been overtaken
    `MOST_OVERTAKES` times, one of its sequences is protected: it ranks above all until it ends.
    So is a sequence that keeps being preempted before it has read its prompt.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int], Group] = {}
        self._orders: tuple[list[Place], list[Place]] = [], []  # sorted; no two share a turn
        self._unserved: OrderedDict[Group, None] = OrderedDict()
        self._served: dict[Group, None] = {}
        self._next_number = count().__next__
        self._size = self._overtakes = 0
        self.protected: Sequence | None = None

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Sequence]:
        """The waiting sequences, by their groups' arrival."""
        return (sequence for group in self._groups.values() for sequence in group.waiting)

    def group_of(self, sequence: Sequence) -> Group:
        return self._groups[sequence.request.group_key]

    def add(self, sequence: Sequence) -> None:
        key = sequence.request.group_key
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = Group(sequence.request.params.priority, self._next_number())
        group.waiting[sequence] = None
        self._size += 1
        self._update(group)

    def first(self, passed_over: Container[Group], *, by_length: bool = False) -> Sequence | None:
        protected = self.protected
        if protected and protected.slot is None and self.group_of(protected) not in passed_over:
            return protected
        groups = (place[-1] for place in self._orders[by_length] if place[-1] not in passed_over)
        return next((next(iter(group.waiting)) for group in groups), None)

    def standing(self, sequence: Sequence) -> Standing:
        """That which a waiting sequence would have if it ran."""
        group = self.group_of(sequence)
        return -math.inf if sequence is self.protected else group.priority, len(group.running)

    def weakest(self, exempt: Container[Sequence] = ()) -> tuple[Standing, Sequence] | None:
        """The running sequence that should give way first: the youngest of the worst standing."""
        found = None
        for group in self._served:
            rank = len(group.running)
            for sequence in reversed(group.running):
                rank -= 1
                if sequence is not self.protected and sequence not in exempt:
                    own = group.priority, rank, group.running[sequence], sequence
                    found = own if found is None or own > found else found
                    break
        return found and (found[:2], found[3])

    def start(self, sequence: Sequence) -> None:
        group = self.group_of(sequence)
        self._count_overtake(group)
        del group.waiting[sequence]
        self._size -= 1
        group.running[sequence] = self._next_number()
        if group.waiting and next(iter(group.waiting)).request is not sequence.request:
            group.turn = self._next_number()  # each prompt of a list queues afresh
        self._update(group)

    def requeue(self, sequence: Sequence) -> None:
        group = self.group_of(sequence)
        del group.running[sequence]
        group.waiting[sequence] = None
        group.waiting.move_to_end(sequence, last=False)
        self._size += 1
        self._update(group)

    def count_false_start(self, sequence: Sequence) -> None:
        sequence.false_starts += 1
        if sequence.false_starts >= MOST_FALSE_STARTS and self.protected is None:
            self.protected = sequence

    def remove(self, sequence: Sequence) -> None:
        group = self.group_of(sequence)
        if group.running.pop(sequence, None) is None:
            del group.waiting[sequence]
            self._size -= 1
        if sequence is self.protected:
            self.protected = None
        self._update(group)
        if not (group.waiting or group.running):
            del self._groups[sequence.request.group_key]

    def _count_overtake(self, group: Group) -> None:
        oldest = next(iter(self._unserved), group)
        self._overtakes = 0 if oldest is group or self.protected else self._overtakes + 1
        if self._overtakes >= MOST_OVERTAKES:
            self.protected = next(iter(oldest.waiting))

    def _update(self, group: Group) -> None:
        head = next(iter(group.waiting), None)
        for index, size in enumerate((len(group.running), len(head.tokens) if head else 0)):
            order, old = self._orders[index], group.places[index]
            new = group.places[index] = head and (group.priority, size, group.turn, group)
            if old and old != new:
                del order[bisect_left(order, old[:3])]
            if new and old != new:
                insort(order, new)
        unserved = bool(group.waiting) and not group.running
        for groups, belongs in (self._served, group.running), (self._unserved, unserved):
            if belongs:
                groups[group] = None
            else:
                groups.pop(group, None)
