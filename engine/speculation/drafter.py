"""What the engine asks of a drafter. Nothing that one does can change a reply."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ..scheduler.chunks import Chunk
from ..scheduler.scheduler import SchedulerOutput
from ..scheduler.sequence import Sequence


class Offer(NamedTuple):
    """The drafts that a drafter could make for one row."""

    chances: list[float]  # for each, that it and all before it are accepted
    runs_model: bool = False  # each draft takes a pass of the drafter's model
    overhead: float = 0.0  # seconds of this step that go to the row, if it has any drafts
    is_trial: bool = False  # some row should have a draft whatever it costs, to learn the chances
    context: int = 0  # the tokens that each draft attends to


class Drafter(ABC):
    stops_early = False  # for a lone request, it decides for itself how many drafts to make

    @abstractmethod
    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        """Offers up to `most` drafts, to follow the sequence's tokens and those in flight."""

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Makes room for drafts that it offered. Returns how many it can make in this step."""
        return count

    @abstractmethod
    def draft(self, chunks: list[Chunk]) -> None:
        """Has the device fill in these decodes' drafts. It is called once in every step."""

    def draft_alone(self, chunk: Chunk) -> int:
        """If it `stops_early`, makes some of a lone request's drafts, and returns how many."""
        raise NotImplementedError

    def follow(self, step: SchedulerOutput) -> None:
        """Is told of each step, once its sampler has been dispatched."""
        return

    def settle(self, sequence: Sequence, drafted: int, accepted: int, missed: bool) -> None:
        """Is told what became of its drafts, before the accepted ones join the sequence.

        `missed` says that the next one was wrong, and not just left unverified.
        """
        return

    def release(self, sequence: Sequence) -> None:
        """Is told that a sequence has ended, or has been preempted."""
        return

    def reset_prefix_cache(self) -> None:
        return

    def close(self) -> None:
        return
