"""Adds drafts to a step's decodes, and takes back those that the verifier rejects."""

import logging
from dataclasses import dataclass

from ..config import EngineConfig
from ..runner.model_runner import ModelRunner
from ..scheduler.scheduler import Chunk, Scheduler, SchedulerOutput
from ..scheduler.sequence import Sequence
from ..tokenizer.tokenizer import Tokenizer
from .draft_model import ModelDrafter
from .drafter import Drafter, Offer
from .guesser import Guesser
from .head import HeadDrafter
from .host import HostDrafter
from .planner import Planner
from .step_times import StepTimes, measure_steps

logger = logging.getLogger(__name__)

RECENT_STEPS = 32


@dataclass
class Drafts:
    """One row's drafts in one step."""

    drafter: Drafter
    count: int  # that the forward pass computed
    verified: int = 0  # fewer, if a grammar had masks for fewer
    first_row: int = 0  # among the sampler's


class Speculator:
    """`shares_cores` says that the host and the device are one processor."""

    def __init__(
        self, scheduler: Scheduler, drafters: list[Drafter], planner: Planner, *, shares_cores: bool
    ) -> None:
        self._scheduler, self._planner, self._shares_cores = scheduler, planner, shares_cores
        self.drafters = drafters
        self._steps_since_guess = RECENT_STEPS
        scheduler.on_leaving = self._release

    @property
    def wants_tokens_first(self) -> bool:
        """Whether the last step should be read before the next is scheduled.

        The host guesses better from the latest tokens, and a CPU has no idle device to lose by it.
        """
        return self._shares_cores and self._steps_since_guess < RECENT_STEPS

    def draft(self, step: SchedulerOutput) -> dict[Sequence, Drafts]:
        """Lengthens the step's decodes, and dispatches the drafters that fill them in."""
        drafts: dict[Sequence, Drafts] = {}
        by_drafter: dict[Drafter, list[Chunk]] = {drafter: [] for drafter in self.drafters}
        self._steps_since_guess += 1
        for index, drafter, wanted in self._plan(step):
            chunk = step.chunks[index]
            if count := drafter.reserve(chunk.sequence, wanted):
                step.chunks[index] = chunk = self._scheduler.add_drafts(chunk, count)
            if chunk.size > 1:
                drafts[chunk.sequence] = Drafts(drafter, chunk.size - 1)
                by_drafter[drafter].append(chunk)
                if isinstance(drafter, HostDrafter):
                    self._steps_since_guess = 0
        for drafter, chunks in by_drafter.items():
            drafter.draft(chunks)
        if drafts:  # the kernels for short rows take the leading ones
            step.chunks.sort(key=lambda chunk: chunk.size)
        return drafts

    def follow(self, step: SchedulerOutput) -> None:
        for drafter in self.drafters:
            drafter.follow(step)

    def settle(self, sequence: Sequence, drafts: Drafts, accepted: int) -> None:
        """It must come before the step's tokens join the sequence."""
        stats = self._scheduler.stats
        stats.drafts += bool(drafts.verified)
        stats.draft_tokens += drafts.verified
        stats.accepted_tokens += accepted
        if sequence.slot is not None:
            self._scheduler.kv_cache.rewind(sequence, drafts.count - accepted)
            drafts.drafter.settle(sequence, drafts.count, drafts.verified, accepted)

    def _plan(self, step: SchedulerOutput) -> list[tuple[int, Drafter, int]]:
        """Returns the index of each chunk that should have drafts, its drafter and their count."""
        rows = len(step.resumed) + sum(chunk.samples for chunk in step.chunks)
        if not (step.budget and self._planner.could_gain(rows)):
            return []
        found: list[tuple[int, Drafter, Offer]] = []
        for index, chunk in enumerate(step.chunks):
            if (most := self._scheduler.most_drafts(chunk)) > 0:
                offers = ((each, each.offer(chunk.sequence, most)) for each in self.drafters)
                if chosen := next(((index, by, offer) for by, offer in offers if offer), None):
                    found.append(chosen)
        counts = (
            self._planner.plan([offer for _, _, offer in found], rows, step.budget) if found else []
        )
        return [
            (i, drafter, count)
            for (i, drafter, _), count in zip(found, counts, strict=True)
            if count
        ]

    def _release(self, sequence: Sequence) -> None:
        for drafter in self.drafters:
            drafter.release(sequence)


def start_speculator(
    config: EngineConfig, scheduler: Scheduler, runner: ModelRunner, tokenizer: Tokenizer | None
) -> Speculator | None:
    if (settings := config.speculative_config) is None:
        return None
    layout, times = runner.executor.layout, measure_steps(runner)
    lookup = settings.prompt_lookup_min, settings.prompt_lookup_max
    guesser = Guesser(lookup if settings.method == "ngram" else None, tokenizer)
    drafters: list[Drafter] = [HostDrafter(runner, guesser)]  # a row takes the first offer
    if layout.draft:
        context, caching = layout.draft.arch.context_length, config.enable_prefix_caching
        drafters.append(ModelDrafter(runner, times, context, prefix_caching=caching))
    elif layout.head:
        drafters.append(HeadDrafter(runner))
    _report(settings.method, settings.num_speculative_tokens, times)
    planner = Planner(times, adaptive=settings.adaptive)
    return Speculator(scheduler, drafters, planner, shares_cores=layout.numerics.platform == "cpu")


def _report(method: str, most: int, times: StepTimes) -> None:
    step, draft = times
    logger.info(
        "Speculation: %s, up to %d drafts; a step takes %.1f ms with none, and %.1f ms with all%s",
        *(method, most, 1e3 * step[1], 1e3 * step[: 2 + most][-1]),
        f"; each takes {1e3 * draft[1]:.1f} ms to make" if draft else "",
    )
    if draft and draft[1] > step[1] / 2:
        logger.warning("The drafter takes over half the model's time, so it will seldom be used")
