"""Decides which tokens each step computes: first come, first served, under a token budget."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..limits import Limits
from ..stats import EngineStats
from .page_pool import PagePool, page_key, root_key
from .sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int  # position of its first token
    size: int
    draws: bool  # it reaches the end of the known tokens, so a token is drawn after it


@dataclass
class Step:
    """Work that must be dispatched before the next `schedule`: its pages are already published."""

    admitted: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    """`running` is oldest first, and only its last entry can be in mid-prefill.

    So walking it in order puts decodes first, and preempting from its end never undoes work of the
    step being built. The oldest generation is never preempted, which guarantees progress.
    """

    def __init__(self, limits: Limits, stats: EngineStats, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.stats = stats
        self.prefix_caching = prefix_caching
        self.pool = PagePool(limits.num_pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # leaving it takes no search
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(limits.max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """The one way out, whether by finishing, cancellation or error."""
        assert not sequence.finished
        sequence.finished = True
        if sequence.slot is None:
            del self.waiting[sequence]
        else:
            self._vacate(sequence)

    def uncache(self, sequence: Sequence) -> None:
        """Its pages may hold NaN, so no later request must find them in the prefix cache."""
        self.pool.withdraw(sequence.pages)
        sequence.published = len(sequence.pages)

    def postpone_draw(self, sequence: Sequence) -> None:
        """It sits out until its mask is filled, and then computes its last token again."""
        sequence.num_computed_tokens -= 1
        sequence.missed_draw = True

    def schedule(self) -> Step:
        step, budget = Step(), self.limits.max_num_batched_tokens
        preemptions, page_size = self.stats.preemptions, self.limits.page_size
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens) + sequence.in_flight
            if length >= sequence.max_length or (sequence.missed_draw and sequence.paused):
                continue
            if length - sequence.num_computed_tokens == 1 and length % page_size > 1:
                # Most rows: one token in mid-page, so there is no page to find or to publish.
                sequence.num_computed_tokens, budget = length, budget - 1
                step.chunks.append(tuple.__new__(Chunk, (sequence, length - 1, 1, True)))
            elif len(sequence.pages) * page_size >= length or self._make_room(sequence, length):
                budget -= self._add_chunk(step, sequence, length, budget)
        # A victim's last token may still be in flight, and its slot cannot be rebuilt without it.
        if self.stats.preemptions == preemptions:
            while budget and self.waiting and self._admit(next(iter(self.waiting))):
                sequence = self.waiting.popitem(last=False)[0]
                step.admitted.append(sequence)
                budget -= self._add_chunk(step, sequence, len(sequence.tokens), budget)
        return step

    def update_gauges(self) -> None:
        self.stats.running, self.stats.waiting = len(self.running), len(self.waiting)
        self.stats.cache_usage = 1 - self.pool.available / self.pool.size

    def _add_chunk(self, step: Step, sequence: Sequence, length: int, budget: int) -> int:
        start = sequence.num_computed_tokens
        size = length - start if length - start < budget else budget
        assert size > 0
        sequence.num_computed_tokens = end = start + size
        step.chunks.append(Chunk(sequence, start, size, end == length))
        if end // self.limits.page_size > sequence.published:
            self._publish(sequence)
        return size

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Find a page for the next token, preempting the youngest. False if that is itself."""
        while len(sequence.pages) * self.limits.page_size < length:
            if pages := self.pool.acquire(1):
                sequence.pages += pages
                continue
            victim = self.running[-1]
            self._vacate(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.stats.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if not self._free_slots:
            return False
        assert not sequence.in_flight
        length, page_size = len(sequence.tokens), self.limits.page_size
        # The token before one that is drawn or scored must be computed, for its hidden state.
        first_needed = (sequence.unscored.start if sequence.unscored else length) - 1
        reusable = first_needed // page_size if self.prefix_caching else 0
        cached = self.pool.match(self._page_keys(sequence, reusable)[:reusable])
        # A spare page for each running generation saves admitting one only to preempt it.
        fresh = self.limits.pages_for(length) - len(cached)
        if (pages := self.pool.acquire(fresh, cached, spare=len(self.running))) is None:
            return False
        sequence.slot, sequence.pages = self._free_slots.pop(), pages
        sequence.published, sequence.num_computed_tokens = len(cached), len(cached) * page_size
        self.running.append(sequence)
        sequence.admissions += 1
        if sequence.admissions == 1:
            sequence.tokens = list(sequence.tokens)
            self._count_arrival(sequence)
        return True

    def _count_arrival(self, sequence: Sequence) -> None:
        request, stats = sequence.request, self.stats
        stats.queue_time.observe(time.monotonic() - request.arrived)
        if sequence.choice == 0:
            request.cached_tokens = sequence.num_computed_tokens
            stats.prompt_tokens += len(request.prompt)
            if self.prefix_caching:
                stats.prefix_queries += len(request.prompt)
                stats.prefix_hits += sequence.num_computed_tokens

    def _vacate(self, sequence: Sequence) -> None:
        """A step in flight may yet write to these pages; it runs before any later one."""
        assert sequence.slot is not None
        self._publish(sequence)
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages = None, []
        sequence.num_computed_tokens = sequence.published = 0

    def _publish(self, sequence: Sequence) -> None:
        """Offer the pages that are full, and whose tokens the host knows, to the prefix cache."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // self.limits.page_size
        if full > sequence.published and self.prefix_caching:
            keys = self._page_keys(sequence, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.pages[index], keys[index])
            sequence.published = full

    def _page_keys(self, sequence: Sequence, at_least: int) -> list[bytes]:
        keys, size = sequence.page_keys, self.limits.page_size
        for index in range(len(keys), at_least):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            parent = keys[-1] if keys else root_key(sequence.request.params.cache_salt)
            keys.append(page_key(parent, tokens))
        return keys
