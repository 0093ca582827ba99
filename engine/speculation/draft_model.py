"""The drafter for `draft_model`: a smaller model, with a cache of its own."""

import copy
from itertools import accumulate

from ..limits import RESERVED_PAGE
from ..runner.input_batch import StoppingRule
from ..runner.model_runner import ModelRunner
from ..scheduler.chunks import Chunk
from ..scheduler.kv_cache_manager import KVCacheManager
from ..scheduler.sequence import Sequence
from .acceptance import Acceptance
from .drafter import Drafter, Offer
from .step_times import StepTimes

# A round starts from the last two tokens, since the round before never read its last draft.
ROUND_START = 2
HORIZON = 128  # a reply is expected to go on for this many tokens, or for as many as it has
USUAL_PROBABILITY = 0.5  # about what a draft model gives its own draws
AFTER_DOUBT = 0.85  # a draft that follows a doubtful one has this share of the usual chance
TRIAL_STEPS = 20  # the most time, in steps, that goes to catching up only to learn the chances


class ModelDrafter(Drafter):
    """It reads a sequence only once its drafts are wanted, so a prompt never waits for it.

    Each sequence has a shadow, which shares its tokens and its slot, and holds the draft model's
    pages. A shadow that finds no room has no drafts, and preempts nobody.
    """

    def __init__(
        self,
        runner: ModelRunner,
        times: StepTimes,
        context: int,
        *,
        prefix_caching: bool,
        stops_early: bool = False,
    ) -> None:
        self._runner, self._times, self._limits = runner, times, runner.draft_limits
        self.stops_early = stops_early
        self.cache = KVCacheManager(
            self._limits, prefix_caching=prefix_caching and not self._limits.state_entries
        )
        self._acceptance, self._context = Acceptance(), context
        self._shadows: dict[Sequence, Sequence] = {}
        self._catching_up: list[Chunk] = []
        self._budget = self._limits.max_num_batched_tokens

    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        if not sequence.output_length:  # its first token would wait while the prompt is read
            return None
        if (shadow := self._shadow(sequence)) is None or _length(sequence) + most > self._context:
            return None
        behind = _length(sequence) - shadow.num_computed_tokens - ROUND_START
        # The device moves back only a round's usual two tokens, and a recurrent state needs both.
        if (behind and sequence.drafts_in_flight) or (behind < 0 and shadow.state):
            return None
        chances = self._acceptance.chances(sequence, most)
        seconds = max(behind, 0) * self._times.catching_up
        left = sequence.max_length - len(sequence.tokens)
        horizon = min(left, max(HORIZON, sequence.output_length))
        # A reply that is about to end would give few trials for its catching up.
        affordable = min(TRIAL_STEPS, left / 8) * self._times.step[1]
        trial = self._acceptance.needs_trials and seconds <= affordable
        overhead = seconds * (1 + sum(chances)) / horizon
        return Offer(chances, runs_model=True, overhead=overhead, is_trial=trial)

    def reserve(self, sequence: Sequence, count: int) -> int:
        shadow, length = self._shadows[sequence], _length(sequence)
        start, shadow.in_flight = shadow.num_computed_tokens, sequence.in_flight
        if length - start > self._budget:  # it catches up as far as it can, and drafts later
            end = min(start + self._budget, length - ROUND_START)
            if end > start and self.cache.reserve(shadow, end):
                self._catching_up.append(self._advance(shadow, end))
                self._budget -= end - start
            return 0
        if count := self.cache.reserve_drafts(shadow, start, length - 1, count):
            self._budget -= length - start
        return count

    def draft(self, chunks: list[Chunk]) -> None:
        rows = [
            (self._shadows[sequence], start + 1, size - 1) for sequence, start, size, _ in chunks
        ]
        rows.sort(key=lambda row: row[1] - row[0].num_computed_tokens)
        own = [self._advance(shadow, length) for shadow, length, _ in rows] + self._catching_up
        for shadow, _, count in rows:
            shadow.num_computed_tokens += count - 1
            if shadow.state:
                shadow.state.drafts = count
        depth = 0
        while own:
            self._runner.forward_draft(own)
            ends = accumulate(chunk.size for chunk in own)
            drawn = [
                (end - 1, row[0].slot or 0, depth) for row, end in zip(rows, ends, strict=False)
            ]
            if drawn:
                self._runner.propose(drawn)
            rows = [row for row in rows if row[2] > depth + 1]
            own = [Chunk(shadow, length + depth, 1, True) for shadow, length, _ in rows]
            depth += 1
        self._acceptance.step += 1
        self._catching_up, self._budget = [], self._limits.max_num_batched_tokens
        self.cache.begin_step()
        if self.cache.states:
            drafting = {chunk.sequence for chunk in chunks}
            for sequence, shadow in self._shadows.items():
                if not (sequence.drafts_in_flight or sequence in drafting):
                    self.cache.free_spares(shadow)

    def draft_alone(self, chunk: Chunk) -> int:
        shadow, length, most = self._shadows[chunk.sequence], chunk.start + 1, chunk.size - 1
        if shadow.num_computed_tokens < length - ROUND_START:
            self._runner.forward_draft([self._advance(shadow, length - ROUND_START)])
        passes = [self._advance(shadow, length + depth) for depth in range(most)]
        made = self._runner.draft_while_sure(passes, self._stopping_rule(chunk))
        shadow.num_computed_tokens -= most - made
        return made

    def settle(self, sequence: Sequence, drafted: int, accepted: int, missed: bool) -> None:
        self._acceptance.record(sequence, accepted, missed)
        shadow, rejected = self._shadows[sequence], drafted - accepted
        # After a rejection one token starts a round, unless two have been dispatched already.
        if rejected and not shadow.state and shadow.num_computed_tokens < _length(sequence):
            rejected -= 1
        self.cache.rewind(shadow, rejected)

    def release(self, sequence: Sequence) -> None:
        self._acceptance.forget(sequence)
        if shadow := self._shadows.pop(sequence, None):
            self.cache.free(shadow)

    def reset_prefix_cache(self) -> None:
        self.cache.reset_prefix_cache()

    def _stopping_rule(self, chunk: Chunk) -> StoppingRule:
        """Another draft pays if its chance, times the time of a token, is more than it costs."""
        times, context, most = self._times, chunk.start, chunk.size - 1
        chances = self._acceptance.chances(chunk.sequence, most)
        step = times.step[1] + context * times.row_attention
        cost = times.draft[1] + (times.step[1 + most] - times.step[1]) / most
        cost += context * (times.draft_attention + times.drafter_attention)
        token = min((step + n * cost) / (1 + sum(chances[:n])) for n in range(most + 1))
        floor = max(chances[0] - USUAL_PROBABILITY, 0) / (1 - USUAL_PROBABILITY)
        return StoppingRule(most, floor, enough=min(cost / (AFTER_DOUBT * chances[0] * token), 1))

    def _shadow(self, sequence: Sequence) -> Sequence | None:
        if sequence not in self._shadows:
            shadow = copy.copy(sequence)
            shadow.state, shadow.row = None, list(sequence.row)
            if not self.cache.allocate(shadow, running=0):
                return None
            self._shadows[sequence] = shadow
            self._runner.set_draft_pages(sequence.slot or 0, shadow.pages)
        return self._shadows[sequence]

    def _advance(self, shadow: Sequence, end: int) -> Chunk:
        start, shadow.num_computed_tokens = shadow.num_computed_tokens, end
        if shadow.state:  # it takes no snapshots, and may wait many steps for its first chunk
            shadow.state.source = shadow.state.own if start else RESERVED_PAGE
        return Chunk(shadow, start, end - start, False)


def _length(sequence: Sequence) -> int:
    return len(sequence.tokens) + sequence.in_flight
