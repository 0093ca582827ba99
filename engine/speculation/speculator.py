"""Adds drafts to a step's decodes, and takes back those that the verifier rejects."""

import logging
import math
from dataclasses import dataclass, field

from ...sampling.ops.verifier import REJECTED
from ..config import EngineConfig
from ..config.speculation import SpeculativeConfig
from ..runner.input_batch import bucket_for
from ..runner.model_runner import ModelRunner
from ..scheduler.chunks import Chunk
from ..scheduler.scheduler import Scheduler, SchedulerOutput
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

# On a CPU, a guess that promises so many tokens has the next so many steps read first.
GOOD_GUESS, RECENT_STEPS = 0.7, 24
HOST_SHARE = 0.2  # of the shortest step's time, which the host may spend on guessing in each


@dataclass
class Drafts:
    """One row's drafts in one step."""

    drafter: Drafter
    count: int
    rows: range = range(0)  # its own among the sampler's
    tokens: list[int] = field(default_factory=list)  # read only for a grammar's masks


class Speculator:
    """`shares_cores` says that the host and the device are one processor."""

    def __init__(
        self, scheduler: Scheduler, drafters: list[Drafter], planner: Planner, *, shares_cores: bool
    ) -> None:
        self._scheduler, self._planner, self._shares_cores = scheduler, planner, shares_cores
        self.drafters = drafters
        self._steps_since_need = RECENT_STEPS
        scheduler.on_leaving = self._release

    @property
    def wants_tokens_first(self) -> bool:
        """Whether the last step should be read before the next is scheduled.

        The host guesses better from the latest tokens, and a drafter that stops early waits for
        them anyway. On a CPU this leaves no device idle.
        """
        return self._shares_cores and self._steps_since_need < RECENT_STEPS

    def draft(self, step: SchedulerOutput) -> dict[Sequence, Drafts]:
        """Lengthens the step's decodes, and dispatches the drafters that fill them in."""
        drafts: dict[Sequence, Drafts] = {}
        by_drafter: dict[Drafter, list[Chunk]] = {drafter: [] for drafter in self.drafters}
        self._steps_since_need += 1
        is_alone = len(step.chunks) == 1 and not step.resumed
        for index, drafter, offer, wanted in self._plan(step):
            chunk, stops_early = step.chunks[index], is_alone and drafter.stops_early
            if stops_early:
                wanted = min(self._scheduler.most_drafts(chunk), self._planner.most_rows - 1)
            if count := drafter.reserve(chunk.sequence, wanted):
                chunk = self._scheduler.add_drafts(chunk, count)
            if chunk.size == 1:
                continue
            if stops_early:
                chunk = self._scheduler.shorten(chunk, drafter.draft_alone(chunk))
            else:
                by_drafter[drafter].append(chunk)
            if stops_early or (not offer.runs_model and sum(offer.chances) > GOOD_GUESS):
                self._steps_since_need = 0
            step.chunks.sizes[index] = chunk.size
            drafts[chunk.sequence] = Drafts(drafter, chunk.size - 1)
        for drafter, chunks in by_drafter.items():
            drafter.draft(chunks)
        if drafts:  # the kernels for short rows take the leading ones
            step.chunks = step.chunks.shortest_first()
        return drafts

    def follow(self, step: SchedulerOutput) -> None:
        for drafter in self.drafters:
            drafter.follow(step)

    def settle(self, sequence: Sequence, drafts: Drafts, drawn: list[int]) -> None:
        """Takes the tokens of the sequence's rows of the sampler, before they join the sequence."""
        accepted = sum(token != REJECTED for token in drawn[1:])
        missed = accepted + 1 < len(drawn)
        # A grammar has no mask after a draft that it refuses, so the verifier never saw that one.
        if drawn and not missed and accepted < len(drafts.tokens):
            missed = drawn[accepted] != drafts.tokens[accepted]
        stats = self._scheduler.stats
        stats.drafts += 1
        stats.draft_tokens += drafts.count
        stats.accepted_tokens += accepted
        if sequence.slot is not None:
            self._scheduler.kv_cache.rewind(sequence, drafts.count - accepted)
            drafts.drafter.settle(sequence, drafts.count, accepted, missed)

    def close(self) -> None:
        for drafter in self.drafters:
            drafter.close()

    def _plan(self, step: SchedulerOutput) -> list[tuple[int, Drafter, Offer, int]]:
        """Returns each chunk's index, drafter, offer and count of drafts, where it has any."""
        rows = len(step.resumed) + int(step.chunks.samples.sum())
        if not (self._planner.could_gain(rows) and (room := self._room(step))):
            return []
        offers: dict[tuple[int, Drafter], Offer] = {}
        for index, chunk in enumerate(step.chunks):
            sequence, most = chunk.sequence, self._scheduler.most_drafts(chunk)
            if sequence.matcher and not self._planner.affords_masks(sequence.matcher.fill_seconds):
                continue
            for drafter in self.drafters if most > 0 else ():  # a row takes the first offer
                if offer := drafter.offer(sequence, most):
                    offers[index, drafter] = offer._replace(context=chunk.start)
                    break
        if not offers:
            return []
        context = int(step.chunks.starts.sum())
        counts = self._planner.plan(list(offers.values()), rows, room, context)
        return [(*key, offers[key], n) for key, n in zip(offers, counts, strict=True) if n]

    def _room(self, step: SchedulerOutput) -> int:
        """The planner knows the times of decodes, so beside a prompt drafts only fill padding."""
        tokens = int(step.chunks.sizes.sum())
        if tokens == len(step.chunks):
            return step.budget
        return min(step.budget, bucket_for(tokens, self._scheduler.limits.token_buckets) - tokens)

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
    allowance = HOST_SHARE * times.step[1] if settings.adaptive else math.inf
    drafters: list[Drafter] = [HostDrafter(runner, guesser, allowance)]
    if layout.draft:
        context, caching = layout.draft.arch.context_length, config.enable_prefix_caching
        early = layout.has_draft_loop
        drafters.append(
            ModelDrafter(runner, times, context, prefix_caching=caching, stops_early=early)
        )
    elif layout.head:
        drafters.append(HeadDrafter(runner))
    _report(settings, times)
    planner = Planner(times, adaptive=settings.adaptive)
    return Speculator(scheduler, drafters, planner, shares_cores=layout.numerics.platform == "cpu")


def _report(settings: SpeculativeConfig, times: StepTimes) -> None:
    step, draft, most = times.step, times.draft, settings.num_speculative_tokens
    logger.info(
        "Speculation: %s, up to %d drafts; a step takes %.1f ms with none, and %.1f ms with all%s",
        *(settings.method, most, 1e3 * step[1], 1e3 * step[: 2 + most][-1]),
        f"; each takes {1e3 * draft[1]:.1f} ms to make" if draft else "",
    )
    if settings.adaptive and draft and draft[1] > step[1] / 2:
        logger.warning("The drafter takes over half the model's time, so it will seldom be used")
