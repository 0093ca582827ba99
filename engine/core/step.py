"""One step of the engine, with the host's work hidden behind the device's."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...sampling.errors import InvalidRequestError
from ...sampling.grammar.matcher import Guide
from ...sampling.ops.logprobs import Scores
from ...sampling.ops.sampler import Failure, Sampled
from ..errors import GenerationError
from ..request import Event, Generation, Request, Sink
from ..runner.model_runner import Runner
from ..runner.profiler import Trace
from ..scheduler.scheduler import Chunk, Scheduler
from ..tokenizer.tokenizer import Tokenizer
from .grammar_masks import POLL_SECONDS, MaskFiller
from .logprobs import ScoreReader, report_failure
from .stop_checker import accept_token

logger = logging.getLogger(__name__)


class ScoredPiece(NamedTuple):
    request: Request
    positions: range
    scores: Scores


@dataclass
class InFlight:
    """Results still on the device. Rows are tagged by generation, since slots are reused."""

    rows: list[Generation] = field(default_factory=list)
    sampled: Sampled | None = None
    pieces: list[ScoredPiece] = field(default_factory=list)


def _explained(error: Exception) -> Exception:
    """As a client may see it."""
    if isinstance(error, GenerationError | InvalidRequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return GenerationError(f"the request could not be processed ({type(error).__name__})")


class Stepper:
    """Not thread-safe: `EngineLoop` calls it from its one thread."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, tokenizer: Tokenizer | None, trace: Trace
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.tokenizer = tokenizer
        self.stats = scheduler.stats
        self._trace = trace
        self._live: dict[Request, list[Generation]] = {}
        self._in_flight = InFlight()
        self._masks = MaskFiller(runner.limits.slots)
        self._validating: dict[Generation, tuple[Event, Future[None]]] = {}  # with the last event
        self._outbox: list[Event] = []

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def add(self, request: Request) -> None:
        choices = range(request.params.n)
        try:
            self._live[request] = [Generation(request, choice) for choice in choices]
        except Exception as cause:
            error = _explained(cause)
            self._outbox += [Event(request, i, finish_reason="error", error=error) for i in choices]
            self.stats.finished["error"] += len(choices)
            return
        for generation in self._live[request]:
            self.scheduler.add(generation)

    def cancel(self, request: Request) -> None:
        for generation in list(self._live.get(request, ())):
            self._release(generation, "abort")

    def step(self, deliver: Sink) -> None:
        """Start step N+1, then read step N while the device works, then draw for N+1."""
        step = self.scheduler.schedule()
        for generation in step.admitted:
            self.runner.admit(generation)
        if step.chunks:
            self._trace.before_step()
            self.runner.forward(step.chunks)
        self._settle(self._in_flight)
        self._finish_validated()
        self._in_flight = self._draw(step.chunks, deliver)
        self._flush(deliver)
        if not step.chunks and self.busy:  # all that is left waits for a mask or a verdict
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self._masks.close()
        self._trace.close()

    def _flush(self, deliver: Sink) -> None:
        self.scheduler.update_gauges()
        events, self._outbox = self._outbox, []
        deliver(events)

    def _draw(self, chunks: list[Chunk], deliver: Sink) -> InFlight:
        if guides := [
            each.guide for each, _, _, draws in chunks if each.guide and draws and not each.finished
        ]:
            self._flush(deliver)  # the text need not wait for the masks
            self._masks.fill(guides, self.runner.forward_is_done)
        flight, pairs, masks, end = InFlight(), [], {}, 0
        for chunk in chunks:
            generation, _, size, draws = chunk
            end += size
            if generation.slot is None:  # it ended in the step just read, so this work is surplus
                continue
            if generation.unscored:
                flight.pieces += self._score_prompt(chunk, end - size)
            if not draws:
                continue
            if generation.guide is not None:
                if (mask := self._mask_or_withdraw(generation, generation.guide)) is None:
                    continue
                masks[len(pairs)] = mask
            generation.in_flight = 1
            flight.rows.append(generation)
            pairs.append((end - 1, generation.slot))
        if pairs:
            flight.sampled = self.runner.draw(pairs, masks)
        return flight

    def _mask_or_withdraw(self, generation: Generation, guide: Guide) -> np.ndarray | None:
        """A generation whose mask is late draws in a later step. One whose mask failed ends."""
        if (mask := guide.mask) is None:
            self.scheduler.postpone_draw(generation)
            return None
        generation.missed_draw = False
        if guide.error is not None:
            self._send(generation, self._failure(generation, guide.error))
            return None
        return mask

    def _score_prompt(self, chunk: Chunk, first_index: int) -> list[ScoredPiece]:
        """Score the prompt tokens that this chunk predicts, a bounded piece at a time."""
        generation, size = chunk.generation, self.runner.limits.score_rows
        request, unscored = generation.request, generation.unscored
        due = range(unscored.start, min(unscored.stop, chunk.start + chunk.size + 1))
        generation.unscored = unscored[len(due) :]
        pieces = []
        try:
            for start in range(0, len(due), size):
                positions = due[start : start + size]
                pairs = [(first_index + p - 1 - chunk.start, request.prompt[p]) for p in positions]
                pieces.append(ScoredPiece(request, positions, self.runner.score(pairs)))
        except Exception as error:
            self._drop_prompt_logprobs(request, error)
        return pieces

    def _settle(self, flight: InFlight) -> None:
        for piece in flight.pieces:
            self._read_prompt_scores(piece)
        if flight.sampled is None:
            return
        tokens, scores = flight.sampled.tokens.tolist(), ScoreReader(Scores(*flight.sampled[1:]))
        now, earlier = time.monotonic(), []  # when each row had its last token
        for row, generation in enumerate(flight.rows):
            generation.in_flight = 0
            if generation.finished:
                continue
            try:
                event = accept_token(generation, tokens[row], self.tokenizer)
            except Exception as error:
                event = self._failure(generation, error)
            if event.token_id is not None:
                if generation.last_token_time is None:
                    self.stats.count_first_token(now - generation.request.arrived)
                else:
                    earlier.append(generation.last_token_time)
                generation.last_token_time = now
                if generation.top_logprobs is not None:
                    try:
                        event.logprob = scores.entry(row, event.token_id, generation.top_logprobs)
                    except Exception as error:
                        generation.top_logprobs = None
                        report_failure(self.stats, error)
            if event.finish_reason is None:
                self._outbox.append(event)
            else:
                if tokens[row] == Failure.NON_FINITE_LOGITS:
                    self.scheduler.distrust(generation)
                self._finish(generation, event)
        for then, count in Counter(earlier).items():
            self.stats.count_later_tokens(now - then, count)

    def _finish(self, generation: Generation, event: Event) -> None:
        guide = generation.guide
        if event.finish_reason == "stop" and guide and guide.grammar.validate:
            verdict = guide.grammar.validate(guide.text(generation.text.length))
            self._validating[generation] = event, verdict
            self.scheduler.release(generation)
        else:
            self._send(generation, event)

    def _finish_validated(self) -> None:
        for generation, (event, verdict) in list(self._validating.items()):
            if verdict.done():
                if error := verdict.exception():
                    logger.error("A guided reply failed validation")  # the error quotes the text
                    event.finish_reason, event.stop_reason = "error", None
                    event.error = GenerationError(f"the reply failed its last validation: {error}")
                self._send(generation, event)

    def _send(self, generation: Generation, event: Event) -> None:
        self._outbox.append(event)
        if event.finish_reason:
            self.stats.request_latency.observe(time.monotonic() - generation.request.arrived)
            self._release(generation, event.finish_reason)

    def _failure(self, generation: Generation, error: Exception) -> Event:
        """Whatever goes wrong with one generation's token ends that generation alone."""
        text, error = generation.text.flush(), _explained(error)
        return Event(
            generation.request, generation.choice, text=text, finish_reason="error", error=error
        )

    def _read_prompt_scores(self, piece: ScoredPiece) -> None:
        request, scores = piece.request, ScoreReader(piece.scores)
        if request.prompt_logprobs is None:
            return
        try:
            request.prompt_logprobs += [
                scores.entry(row, request.prompt[position], request.params.prompt_logprobs or 0)
                for row, position in enumerate(piece.positions)
            ]
        except Exception as error:
            self._drop_prompt_logprobs(request, error)

    def _drop_prompt_logprobs(self, request: Request, error: Exception) -> None:
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = None
            report_failure(self.stats, error)

    def _release(self, generation: Generation, reason: str) -> None:
        if self._validating.pop(generation, None) is None:  # else it gave up its slot already
            self.scheduler.release(generation)
        self.stats.finished[reason] += 1
        siblings = self._live[generation.request]
        siblings.remove(generation)
        if not siblings:
            del self._live[generation.request]
