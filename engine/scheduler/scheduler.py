"""Decides which tokens each step computes: first come, first served, under a token budget."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..limits import Limits
from ..request import Generation
from ..stats import Stats
from .page_pool import PagePool, page_key, root_key


class Chunk(NamedTuple):
    generation: Generation
    start: int  # position of its first token
    size: int
    draws: bool  # it reaches the end of the known tokens, so a token is drawn after it


@dataclass
class Step:
    """Work that must be dispatched before the next `schedule`: its pages are already published."""

    admitted: list[Generation] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    """`running` is oldest first, and only its last entry can be in mid-prefill.

    So walking it in order puts decodes first, and preempting from its end never undoes work of the
    step being built. The oldest generation is never preempted, which guarantees progress.
    """

    def __init__(self, limits: Limits, stats: Stats, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.stats = stats
        self.prefix_caching = prefix_caching
        self.pool = PagePool(limits.pages)
        self.waiting: OrderedDict[Generation, None] = OrderedDict()  # leaving it takes no search
        self.running: list[Generation] = []
        self._free_slots = list(reversed(range(limits.slots)))

    def add(self, generation: Generation) -> None:
        self.waiting[generation] = None

    def release(self, generation: Generation) -> None:
        """The one way out, whether by finishing, cancellation or error."""
        assert not generation.finished
        generation.finished = True
        if generation.slot is None:
            del self.waiting[generation]
        else:
            self._vacate(generation)

    def distrust(self, generation: Generation) -> None:
        """Its pages may hold NaN, so no later request must find them in the prefix cache."""
        self.pool.withdraw(generation.pages)
        generation.published = len(generation.pages)

    def postpone_draw(self, generation: Generation) -> None:
        """It sits out until its mask is filled, and then computes its last token again."""
        generation.computed -= 1
        generation.missed_draw = True

    def schedule(self) -> Step:
        step, budget = Step(), self.limits.step_tokens
        preemptions, page_size = self.stats.preemptions, self.limits.page_size
        for generation in self.running:  # preemption shortens the list from its end
            length = len(generation.tokens) + generation.in_flight
            if length >= generation.max_length or (generation.missed_draw and generation.paused):
                continue
            if length - generation.computed == 1 and length % page_size > 1:
                # Most rows: one token in mid-page, so there is no page to find or to publish.
                generation.computed, budget = length, budget - 1
                step.chunks.append(tuple.__new__(Chunk, (generation, length - 1, 1, True)))
            elif len(generation.pages) * page_size >= length or self._make_room(generation, length):
                budget -= self._add_chunk(step, generation, length, budget)
        # A victim's last token may still be in flight, and its slot cannot be rebuilt without it.
        if self.stats.preemptions == preemptions:
            while budget and self.waiting and self._admit(next(iter(self.waiting))):
                generation = self.waiting.popitem(last=False)[0]
                step.admitted.append(generation)
                budget -= self._add_chunk(step, generation, len(generation.tokens), budget)
        return step

    def update_gauges(self) -> None:
        self.stats.running, self.stats.waiting = len(self.running), len(self.waiting)
        self.stats.cache_usage = 1 - self.pool.available / self.pool.size

    def _add_chunk(self, step: Step, generation: Generation, length: int, budget: int) -> int:
        start = generation.computed
        size = length - start if length - start < budget else budget
        assert size > 0
        generation.computed = end = start + size
        step.chunks.append(Chunk(generation, start, size, end == length))
        if end // self.limits.page_size > generation.published:
            self._publish(generation)
        return size

    def _make_room(self, generation: Generation, length: int) -> bool:
        """Find a page for the next token, preempting the youngest. False if that is itself."""
        while len(generation.pages) * self.limits.page_size < length:
            if pages := self.pool.acquire(1):
                generation.pages += pages
                continue
            victim = self.running[-1]
            self._vacate(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.stats.preemptions += 1
            if victim is generation:
                return False
        return True

    def _admit(self, generation: Generation) -> bool:
        if not self._free_slots:
            return False
        assert not generation.in_flight
        length, page_size = len(generation.tokens), self.limits.page_size
        # The token before one that is drawn or scored must be computed, for its hidden state.
        first_needed = (generation.unscored.start if generation.unscored else length) - 1
        reusable = first_needed // page_size if self.prefix_caching else 0
        cached = self.pool.match(self._page_keys(generation, reusable)[:reusable])
        # A spare page for each running generation saves admitting one only to preempt it.
        fresh = self.limits.pages_for(length) - len(cached)
        if (pages := self.pool.acquire(fresh, cached, spare=len(self.running))) is None:
            return False
        generation.slot, generation.pages = self._free_slots.pop(), pages
        generation.published, generation.computed = len(cached), len(cached) * page_size
        self.running.append(generation)
        generation.admissions += 1
        if generation.admissions == 1:
            generation.tokens = list(generation.tokens)
            self._count_arrival(generation)
        return True

    def _count_arrival(self, generation: Generation) -> None:
        request, stats = generation.request, self.stats
        stats.queue_time.observe(time.monotonic() - request.arrived)
        if generation.choice == 0:
            request.cached_tokens = generation.computed
            stats.prompt_tokens += len(request.prompt)
            if self.prefix_caching:
                stats.prefix_queries += len(request.prompt)
                stats.prefix_hits += generation.computed

    def _vacate(self, generation: Generation) -> None:
        """A step in flight may yet write to these pages; it runs before any later one."""
        assert generation.slot is not None
        self._publish(generation)
        self.running.remove(generation)
        self.pool.release(generation.pages)
        self._free_slots.append(generation.slot)
        generation.slot, generation.pages = None, []
        generation.computed = generation.published = 0

    def _publish(self, generation: Generation) -> None:
        """Offer the pages that are full, and whose tokens the host knows, to the prefix cache."""
        full = min(generation.computed, len(generation.tokens)) // self.limits.page_size
        if full > generation.published and self.prefix_caching:
            keys = self._page_keys(generation, full)
            for index in range(generation.published, full):
                self.pool.publish(generation.pages[index], keys[index])
            generation.published = full

    def _page_keys(self, generation: Generation, at_least: int) -> list[bytes]:
        keys, size = generation.page_keys, self.limits.page_size
        for index in range(len(keys), at_least):
            tokens = generation.tokens[index * size : (index + 1) * size]
            parent = keys[-1] if keys else root_key(generation.request.params.cache_salt)
            keys.append(page_key(parent, tokens))
        return keys
