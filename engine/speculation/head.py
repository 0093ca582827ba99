"""The drafter for `mtp` and `eagle3`: one layer that reads the model's hidden states."""

from ..runner.model_runner import ModelRunner
from ..scheduler.chunks import Chunk
from ..scheduler.scheduler import SchedulerOutput
from ..scheduler.sequence import Sequence
from .acceptance import Acceptance
from .drafter import Drafter, Offer


class HeadDrafter(Drafter):
    """The model's hidden states do not outlast their step, so the head runs after every step.

    Its keys and values lie in the model's pages. Those at a position depend on the next token too,
    so they are inexact where a prompt leaves a cached prefix, and where a mask was late. That can
    only cost a draft.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._acceptance = runner, Acceptance()
        self._current: set[Sequence] = set()  # the head has seen their last tokens

    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        if sequence not in self._current:
            return None
        chances = self._acceptance.chances(sequence, most)
        return Offer(chances, runs_model=True, is_trial=self._acceptance.needs_trials)

    def draft(self, chunks: list[Chunk]) -> None:
        self._acceptance.step += 1
        depth = 0
        while chunks := [chunk for chunk in chunks if chunk.size > 1 + depth]:
            if depth:
                self._runner.forward_head(
                    [Chunk(chunk.sequence, chunk.start + depth - 1, 1, True) for chunk in chunks]
                )
            slots = [chunk.sequence.slot or 0 for chunk in chunks]
            self._runner.propose([(slot, slot, depth) for slot in slots])
            depth += 1

    def follow(self, step: SchedulerOutput) -> None:
        if step.chunks:
            self._runner.follow_with_head(step.chunks)
        for sequence in step.chunks.sequences:
            if sequence.in_flight and sequence.slot is not None:
                self._current.add(sequence)
            else:
                self._current.discard(sequence)

    def settle(self, sequence: Sequence, drafted: int, accepted: int, missed: bool) -> None:
        self._acceptance.record(sequence, accepted, missed)

    def release(self, sequence: Sequence) -> None:
        self._current.discard(sequence)
        self._acceptance.forget(sequence)
