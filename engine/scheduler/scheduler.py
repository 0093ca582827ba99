"""Decides which tokens each step computes: first come, first served, under a token budget."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..limits import Limits
from ..stats import EngineStats
from .kv_cache_manager import KVCacheManager
from .sequence import Sequence


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes. A decode is a chunk of one token."""

    sequence: Sequence
    start: int  # the position of its first token
    size: int
    samples: bool  # it reaches the end of the known tokens, so the next one is sampled


@dataclass
class SchedulerOutput:
    """It must be dispatched before the next `schedule`, since its pages are already cached."""

    admitted: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    """`running` is oldest first, and only its last entry can be in mid-prefill.

    So walking it in order puts decodes first, and preempting from its end never undoes work of the
    step being built. The oldest sequence is never preempted, which guarantees progress.
    """

    def __init__(self, limits: Limits, stats: EngineStats, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.stats = stats
        self.kv_cache = KVCacheManager(limits, prefix_caching=prefix_caching)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue with O(1) removal
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(limits.max_num_seqs)))

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """Every sequence leaves through here, whether it finished, was aborted or failed."""
        assert not sequence.finished
        sequence.finished = True
        if sequence.slot is None:
            del self.waiting[sequence]
        else:
            self._free(sequence)

    def postpone_sampling(self, sequence: Sequence) -> None:
        """Skips a sequence until its grammar mask is ready, and then recomputes its last token."""
        sequence.num_computed_tokens -= 1
        sequence.mask_was_late = True

    def schedule(self) -> SchedulerOutput:
        step, budget = SchedulerOutput(), self.limits.max_num_batched_tokens
        preemptions, page_size = self.stats.preemptions, self.limits.page_size
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens) + sequence.in_flight
            if length >= sequence.max_length or (
                sequence.mask_was_late and sequence.waits_for_mask
            ):
                continue
            if length - sequence.num_computed_tokens == 1 and length % page_size > 1:
                # Fast path: a decode in mid-page has no page to allocate or to cache.
                sequence.num_computed_tokens, budget = length, budget - 1
                step.chunks.append(tuple.__new__(Chunk, (sequence, length - 1, 1, True)))
            elif len(sequence.pages) * page_size >= length or self._make_room(sequence, length):
                budget -= self._add_chunk(step, sequence, length, budget)
        # Nothing is admitted after a preemption. The victim is first in line, but its last token
        # may still be in flight, and its slot cannot be rebuilt without that.
        if self.stats.preemptions == preemptions:
            while budget and self.waiting and self._admit(next(iter(self.waiting))):
                sequence = self.waiting.popitem(last=False)[0]
                step.admitted.append(sequence)
                budget -= self._add_chunk(step, sequence, len(sequence.tokens), budget)
        return step

    def update_gauges(self) -> None:
        self.stats.running, self.stats.waiting = len(self.running), len(self.waiting)
        self.stats.cache_usage = self.kv_cache.usage

    def _add_chunk(
        self, step: SchedulerOutput, sequence: Sequence, length: int, budget: int
    ) -> int:
        start = sequence.num_computed_tokens
        size = length - start if length - start < budget else budget
        assert size > 0
        sequence.num_computed_tokens = end = start + size
        step.chunks.append(Chunk(sequence, start, size, end == length))
        if end // self.limits.page_size > sequence.num_cached_pages:
            self.kv_cache.cache_full_pages(sequence)
        return size

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempts the youngest until `sequence` has its pages. False if it preempts itself."""
        while len(sequence.pages) * self.limits.page_size < length:
            if self.kv_cache.append_page(sequence):
                continue
            victim = self.running[-1]
            self._free(victim)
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
        # Keeping a page for each running sequence avoids admitting one only to preempt it.
        if not self.kv_cache.allocate(sequence, watermark=len(self.running)):
            return False
        sequence.slot = self._free_slots.pop()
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
            if self.kv_cache.prefix_caching:
                stats.prefix_queries += len(request.prompt)
                stats.prefix_hits += sequence.num_computed_tokens

    def _free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.kv_cache.free(sequence)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
