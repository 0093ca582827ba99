"""Decides which tokens each step computes, under a token budget."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..adapter import Adapter
from ..limits import Limits
from ..stats import EngineStats
from .adapter_slots import AdapterSlots
from .chunks import Chunk, Chunks
from .kv_cache_manager import KVCacheManager
from .line import Group, Line
from .sequence import Sequence
from .slots import SlotTable

SNAPSHOT_TOKENS = 256  # drafts pass over page boundaries, so a recurrent state stops this often
# To find a group that can start, a step tries this many in their order, and then by their length.
LOOKAHEAD, SHORTEST = 32, 2
MOST_PASSES = 8
MOST_ADMISSIONS = 64  # in a step; each costs the host a fraction of a millisecond
_NO_CHUNKS = Chunks.of([])


@dataclass
class SchedulerOutput:
    """It must be dispatched before the next `schedule`, since its pages are already cached."""

    admitted: list[Sequence] = field(default_factory=list)
    adapters: dict[int, Adapter] = field(default_factory=dict)  # to write into these slots first
    prefills: dict[Sequence, Chunk] = field(default_factory=dict)
    chunks: Chunks = _NO_CHUNKS  # the decodes, and then the prefills
    resumed: list[Sequence] = field(default_factory=list)  # their late masks have come
    budget: int = 0  # the tokens that are left for drafts


class Scheduler:
    """Every decode runs in every step, and prefills share the rest of the budget.

    A prefill's pages are cached as it is scheduled, so it cannot be preempted in that step. Running
    sequences therefore take their pages before any prefill is scheduled. The one with the best
    standing is never preempted for room, which guarantees progress.
    """

    def __init__(self, limits: Limits, stats: EngineStats, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.stats = stats
        self.kv_cache = KVCacheManager(limits, prefix_caching=prefix_caching)
        self.adapter_slots = AdapterSlots(limits.adapter_slots)
        self.default_adapter: Adapter | None = None  # it serves the requests that name none
        self.slots = SlotTable(limits.max_num_seqs)
        self.waiting = Line()
        self.running: list[Sequence] = []  # oldest first
        self._prefilling: dict[Sequence, Group] = {}  # those in mid-prefill, oldest first
        self.on_leaving: Callable[[Sequence], None] = lambda _: None  # it ends, or is preempted

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Every sequence leaves through here, whether it finished, was aborted or failed."""
        assert not sequence.finished
        sequence.finished = True
        self.waiting.remove(sequence)
        if sequence.slot is None:
            self.on_leaving(sequence)
        else:
            self._free(sequence)

    def schedule(self) -> SchedulerOutput:
        step, table, preemptions = SchedulerOutput(), self.slots, self.stats.preemptions
        self.kv_cache.begin_step()
        if self.limits.rotary_switch:
            self._restart_long(self.limits.rotary_switch)
        if self.limits.max_drafts and self.limits.state_entries:
            self._free_spares()
        slots = self._due_decodes()
        self._reserve_for_running(slots)
        step.budget = self.limits.max_num_batched_tokens - len(slots)
        if not step.budget and (sequence := self.waiting.first(())):
            self._preempt_for(step, sequence)  # decodes fill the step, so it starts in the next
        elif self._prefilling or self.waiting:
            # After a preemption the cache has no room to offer.
            self._add_prefills(step, admits=self.stats.preemptions == preemptions)
        slots = slots[table.decoding[slots] > 0]  # some may have been preempted since
        starts = table.num_computed_tokens[slots]
        table.num_computed_tokens[slots] = starts + 1
        known = starts + 1 - table.in_flight[slots]
        step.chunks = Chunks.of_decodes(table.sequences[slots].tolist(), slots, starts, known)
        if step.prefills:
            step.chunks += Chunks.of(step.prefills.values())
        late = table.sequences[table.mask_was_late > 0].tolist()
        step.resumed = [sequence for sequence in late if not sequence.waits_for_mask]
        if self._lacks_states:
            step.budget = 0
        return step

    def suspend(self) -> None:
        """Sends all running sequences back to the line. No token may be in flight."""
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
        return bool(limits.max_drafts and limits.state_entries and self.waiting and self.slots.free)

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

    def _due_decodes(self) -> np.ndarray:
        table = self.slots
        lengths = table.num_computed_tokens + 1
        due = (table.decoding > table.mask_was_late) & (lengths < table.max_length)
        if self.limits.max_drafts:
            for sequence in table.sequences[due & (table.in_flight > 1)].tolist():
                length = sequence.num_computed_tokens + 1
                # At a landing it sits out a step, to learn whether it is really there.
                due[sequence.slot] = self._next_landing(sequence, length - 1) != length
        return due.nonzero()[0]

    def _reserve_for_running(self, decodes: np.ndarray) -> None:
        """A decode needs the cache only as it opens a page. A prefill may get all of the budget."""
        table, cache, limits = self.slots, self.kv_cache, self.limits
        opening = decodes[table.num_computed_tokens[decodes] % limits.page_size == 0]
        for sequence in table.sequences[opening].tolist():
            while sequence.decoding and not cache.reserve(
                sequence, sequence.num_computed_tokens + 1
            ):
                self._make_room_for(sequence)
        for sequence in list(self._prefilling):
            start = sequence.num_computed_tokens
            end = min(len(sequence.tokens), start + limits.max_num_batched_tokens)
            while sequence.slot is not None and not cache.reserve_pages(sequence, start, end):
                self._make_room_for(sequence)

    def _make_room_for(self, sequence: Sequence) -> None:
        weakest = self.waiting.weakest()
        self._preempt(weakest[1] if weakest else sequence)

    def _add_prefills(self, step: SchedulerOutput, *, admits: bool) -> None:
        """The oldest prefill keeps half of the budget. Shorter ones have first call on the rest."""
        if self._prefilling:
            oldest, *others = self._prefilling
            kept = min(oldest.tokens_to_prefill, -(-step.budget // 2))
            step.budget -= kept
            if admits:
                self._admit_waiting(step, bar=min(map(_urgency, self._prefilling)))
            for sequence in sorted(others, key=_urgency):
                self._add_prefill(step, sequence)
            step.budget += kept
            self._add_prefill(step, oldest)
        if admits:
            self._admit_waiting(step)

    def _add_prefill(self, step: SchedulerOutput, sequence: Sequence) -> None:
        if not step.budget or sequence not in self._prefilling or sequence in step.prefills:
            return
        start, size = sequence.num_computed_tokens, min(sequence.tokens_to_prefill, step.budget)
        has_pages = self.kv_cache.reserve(sequence, start + size)
        assert has_pages  # they were reserved, or counted at its admission
        sequence.num_computed_tokens += size
        step.budget -= size
        step.prefills[sequence] = Chunk(sequence, start, size, not sequence.tokens_to_prefill)
        self.kv_cache.cache_full_pages(sequence)
        if not sequence.tokens_to_prefill:
            del self._prefilling[sequence]

    def _admit_waiting(self, step: SchedulerOutput, bar: tuple[int, int] | None = None) -> None:
        """With `bar`, the best `_urgency` among running prefills, only those that beat it start."""
        line, passed_over, draining = self.waiting, set[Group](), None
        tries, short_of_room = LOOKAHEAD + SHORTEST, None
        while step.budget and tries and len(step.admitted) < MOST_ADMISSIONS:
            sequence = line.first(passed_over, by_length=tries <= SHORTEST)
            # A slot cannot be rebuilt without a token that is still in flight.
            if sequence is None or sequence.in_flight:
                return
            adapter = sequence.request.adapter or self.default_adapter
            group = line.group_of(sequence)
            if (adapter_slot := self.adapter_slots.find(adapter)) is None:
                draining = self.adapter_slots.least_recent  # nobody joins it, so it comes free
            self._update_rotation(sequence)
            # A group prefills one prompt at a time, so that its choices find that prompt cached.
            if (
                adapter_slot is None
                or adapter_slot == draining
                or group in self._prefilling.values()
                or (bar and not self._overtakes(sequence, bar))
            ):
                tries -= 1
            elif self._allocate(step, sequence):
                self._admit(step, sequence, adapter, adapter_slot)
                if short_of_room:
                    short_of_room.passes += 1
                    if short_of_room.passes == MOST_PASSES:
                        return
                continue
            elif (
                self.slots.free and sequence is not line.protected and sequence.passes < MOST_PASSES
            ):
                # It waits for room in the cache, of which a few much shorter prompts may take some.
                short_of_room = short_of_room or sequence
                bar = min(bar or _urgency(sequence), _urgency(sequence))
                tries = min(tries - 1, SHORTEST)
            else:
                return
            passed_over.add(group)

    def _overtakes(self, sequence: Sequence, bar: tuple[int, int]) -> bool:
        """It must be more urgent, or have at most half as much to compute."""
        priority = self.waiting.standing(sequence)[0]
        if priority != bar[0]:
            return priority < bar[0]
        return 2 * (len(sequence.tokens) - self.kv_cache.cached_tokens(sequence)) <= bar[1]

    def _allocate(self, step: SchedulerOutput, sequence: Sequence) -> bool:
        """Finds a slot and pages, for which it preempts sequences of a worse standing."""
        cache = self.kv_cache
        while not (self.slots.free and cache.allocate(sequence, len(self.running))):
            if self.slots.free and cache.is_writing_snapshots:  # it may need only one of those
                return False
            if not self._preempt_for(step, sequence):
                return False
        return True

    def _preempt_for(self, step: SchedulerOutput, sequence: Sequence) -> bool:
        weakest = self.waiting.weakest(exempt=step.prefills)
        if weakest is None or weakest[0] <= self.waiting.standing(sequence):
            return False
        self._preempt(weakest[1])
        return True

    def _preempt(self, sequence: Sequence) -> None:
        if sequence in self._prefilling:
            self.waiting.count_false_start(sequence)
        self._requeue(sequence)
        self.stats.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.waiting.requeue(sequence)

    def _restart_long(self, switch: int) -> None:
        """As in transformers, a sequence that outgrows LongRoPE's switch is computed again."""
        for sequence in self.running[::-1]:
            length = len(sequence.tokens) + sequence.in_flight
            outgrown = switch < length < sequence.max_length and not sequence.drafts_in_flight
            if outgrown and not sequence.is_long:
                self._preempt(sequence)

    def _update_rotation(self, sequence: Sequence) -> None:
        switch = self.limits.rotary_switch
        if switch and len(sequence.tokens) > switch and not sequence.is_long:
            sequence.is_long, sequence.page_hashes = True, []

    def _admit(
        self, step: SchedulerOutput, sequence: Sequence, adapter: Adapter | None, adapter_slot: int
    ) -> None:
        self.waiting.start(sequence)
        self.slots.take(sequence)
        sequence.adapter_slot = adapter_slot
        if adapter and self.adapter_slots.acquire(adapter_slot, adapter):
            step.adapters[adapter_slot] = adapter
        self.running.append(sequence)
        sequence.admissions += 1
        if sequence.admissions == 1:
            sequence.tokens = list(sequence.tokens)
            self._count_arrival(sequence)
        step.admitted.append(sequence)
        self._prefilling[sequence] = self.waiting.group_of(sequence)
        self._add_prefill(step, sequence)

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
        self.kv_cache.free(sequence)
        self.running.remove(sequence)
        self._prefilling.pop(sequence, None)
        self.slots.give_back(sequence)
        self.adapter_slots.release(sequence.adapter_slot)
        self.on_leaving(sequence)


def _urgency(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.params.priority, sequence.tokens_to_prefill
