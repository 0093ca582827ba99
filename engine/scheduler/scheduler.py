"""Decides which tokens each step computes: first come, first served, under a token budget."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..adapter import Adapter
from ..limits import Limits
from ..stats import EngineStats
from .adapter_slots import AdapterSlots
from .kv_cache_manager import KVCacheManager
from .sequence import Sequence

SNAPSHOT_TOKENS = 256  # drafts pass over page boundaries, so a recurrent state stops this often


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes. A decode is one token, and its drafts."""

    sequence: Sequence
    start: int  # the position of its first token, if all drafts in flight are accepted
    size: int
    samples: bool  # it reaches the end of the known tokens, so the next one is sampled


@dataclass
class SchedulerOutput:
    """It must be dispatched before the next `schedule`, since its pages are already cached."""

    admitted: list[Sequence] = field(default_factory=list)
    adapters: dict[int, Adapter] = field(default_factory=dict)  # to write into these slots first
    chunks: list[Chunk] = field(default_factory=list)
    resumed: list[Sequence] = field(default_factory=list)  # their late masks have come
    budget: int = 0  # the tokens that are left for drafts


class Scheduler:
    """`running` is oldest first, and only its last entry can be in mid-prefill.

    So walking it in order puts decodes first, and preempting from its end never undoes work of the
    step being built. The oldest is never preempted for room, which guarantees progress.
    """

    def __init__(self, limits: Limits, stats: EngineStats, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.stats = stats
        self.kv_cache = KVCacheManager(limits, prefix_caching=prefix_caching)
        self.adapter_slots = AdapterSlots(limits.adapter_slots)
        self.default_adapter: Adapter | None = None  # it serves the requests that name none
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue with O(1) removal
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self.on_leaving: Callable[[Sequence], None] = lambda _: None  # it ends, or is preempted

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """Every sequence leaves through here, whether it finished, was aborted or failed."""
        assert not sequence.finished
        sequence.finished = True
        if sequence.slot is None:
            del self.waiting[sequence]
            self.on_leaving(sequence)
        else:
            self._free(sequence)

    def schedule(self) -> SchedulerOutput:
        step, budget = SchedulerOutput(), self.limits.max_num_batched_tokens
        preemptions, page_size = self.stats.preemptions, self.limits.page_size
        self.kv_cache.begin_step()
        if self.limits.rotary_switch:
            self._restart_long(self.limits.rotary_switch)
        if self.limits.max_drafts and self.limits.state_entries:
            self._free_spares()
        for sequence in self.running:  # preemption shortens the list from its end
            length, start = len(sequence.tokens) + sequence.in_flight, sequence.num_computed_tokens
            if length >= sequence.max_length:
                continue
            if sequence.in_flight > 1 and self._next_landing(sequence, length - 1) == length:
                continue  # it sits out a step, to learn whether it is really there
            if sequence.mask_was_late:
                if not sequence.waits_for_mask:
                    step.resumed.append(sequence)
            elif length - start == 1 and length % page_size > 1:
                # Fast path: a decode in mid-page has nothing to allocate, free or cache.
                sequence.num_computed_tokens, budget = length, budget - 1
                step.chunks.append(tuple.__new__(Chunk, (sequence, start, 1, True)))
            else:
                budget -= self._add_chunk(step, sequence, length, budget)
        # Nothing is admitted after a preemption. The victim is first in line, but its last token
        # may still be in flight, and its slot cannot be rebuilt without that.
        if self.stats.preemptions == preemptions:
            while budget and self.waiting and self._admit(step, next(iter(self.waiting))):
                sequence = self.waiting.popitem(last=False)[0]
                step.admitted.append(sequence)
                budget -= self._add_chunk(step, sequence, len(sequence.tokens), budget)
        step.budget = 0 if self._lacks_states else budget
        return step

    def suspend(self) -> None:
        """Sends all running sequences back to the head of the queue. No token may be in flight."""
        while self.running:
            self._requeue(self.running[-1])

    def most_drafts(self, chunk: Chunk) -> int:
        sequence, length = chunk.sequence, chunk.start + 1
        if not sequence.decoding:
            return 0
        return min(self.limits.max_drafts, self._next_landing(sequence, length) - length - 1)

    def add_drafts(self, chunk: Chunk, drafts: int) -> Chunk:
        """Lengthens a decode by as many of these drafts as the cache has room for."""
        sequence, start = chunk.sequence, chunk.start
        drafts = self.kv_cache.reserve_drafts(sequence, start, start + 1, drafts)
        sequence.num_computed_tokens += drafts
        return chunk._replace(size=1 + drafts)

    def shorten(self, chunk: Chunk, drafts: int) -> Chunk:
        """Leaves a decode only this many of its drafts, before it is dispatched."""
        sequence = chunk.sequence
        sequence.num_computed_tokens = chunk.start + 1 + drafts
        if sequence.state:
            sequence.state.drafts = drafts
        return chunk._replace(size=1 + drafts)

    def update_gauges(self, held_back: int = 0) -> None:
        """`held_back` counts the choices that wait outside the scheduler."""
        self.stats.running, self.stats.waiting = len(self.running), len(self.waiting) + held_back
        self.stats.cache_usage = self.kv_cache.usage

    @property
    def _lacks_states(self) -> bool:
        """A request may be waiting for the recurrent state that drafts would take."""
        limits = self.limits
        return bool(
            limits.max_drafts and limits.state_entries and self.waiting and self._free_slots
        )

    def _free_spares(self) -> None:
        for sequence in self.running:
            if not sequence.drafts_in_flight:
                self.kv_cache.free_spares(sequence)

    def _next_landing(self, sequence: Sequence, length: int) -> int:
        """The next length at which the host must act, and which drafts therefore may not pass."""
        landing, limits = sequence.max_length, self.limits
        if limits.rotary_switch and not sequence.is_long:
            landing = min(landing, limits.rotary_switch + 1)
        if limits.state_entries and self.kv_cache.prefix_caching:
            period = limits.pages_for(SNAPSHOT_TOKENS) * limits.page_size
            landing = min(landing, -(-length // period) * period + 1)
        return landing

    def _add_chunk(
        self, step: SchedulerOutput, sequence: Sequence, length: int, budget: int
    ) -> int:
        """Preempts the youngest until the chunk has its pages. Returns its size: 0 if preempted."""
        start = sequence.num_computed_tokens
        end = min(length, start + budget)
        assert end > start
        while not self.kv_cache.reserve(sequence, end):
            self._preempt(victim := self.running[-1])
            if victim is sequence:
                return 0
        sequence.num_computed_tokens = end
        step.chunks.append(Chunk(sequence, start, end - start, end == length))
        self.kv_cache.cache_full_pages(sequence)
        return end - start

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.stats.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _restart_long(self, switch: int) -> None:
        """As in transformers, a sequence that outgrows LongRoPE's switch is computed again."""
        for sequence in self.running[::-1]:
            length = len(sequence.tokens) + sequence.in_flight
            outgrown = switch < length < sequence.max_length and not sequence.drafts_in_flight
            if outgrown and not sequence.is_long:
                self._preempt(sequence)

    def _admit(self, step: SchedulerOutput, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter or self.default_adapter
        if not self._free_slots or (adapter_slot := self.adapter_slots.find(adapter)) is None:
            return False
        assert not sequence.in_flight
        switch = self.limits.rotary_switch
        if switch and len(sequence.tokens) > switch and not sequence.is_long:
            sequence.is_long, sequence.page_hashes = True, []
        if not self.kv_cache.allocate(sequence, len(self.running)):
            return False
        sequence.slot, sequence.adapter_slot = self._free_slots.pop(), adapter_slot
        if adapter and self.adapter_slots.acquire(adapter_slot, adapter):
            step.adapters[adapter_slot] = adapter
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
        self.adapter_slots.release(sequence.adapter_slot)
        sequence.slot, sequence.mask_was_late, sequence.decoding = None, False, False
        self.on_leaving(sequence)
