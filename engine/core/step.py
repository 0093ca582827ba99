"""One step of the engine, with the host's work hidden behind the device's."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...sampling.errors import InvalidRequestError
from ...sampling.grammar.matcher import GrammarMatcher
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Failure, Sampled
from ..errors import GenerationError
from ..runner.model_runner import ModelRunner
from ..runner.profiler import Profiler
from ..scheduler.scheduler import Chunk, Scheduler
from ..scheduler.sequence import Event, Request, Sequence, Sink
from ..tokenizer.tokenizer import Tokenizer
from .grammar_masks import POLL_SECONDS, GrammarMaskFiller
from .logprobs import LogprobsReader, report_failure
from .stop_checker import accept_token

logger = logging.getLogger(__name__)


class ScoredPiece(NamedTuple):
    request: Request
    positions: range
    scores: TokenLogprobs


@dataclass
class InFlight:
    """Results still on the device. Rows are tagged by generation, since slots are reused."""

    rows: list[Sequence] = field(default_factory=list)
    sampled: Sampled | None = None
    pieces: list[ScoredPiece] = field(default_factory=list)


def _explained(error: Exception) -> Exception:
    """As a client may see it."""
    if isinstance(error, GenerationError | InvalidRequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return GenerationError(f"the request could not be processed ({type(error).__name__})")


class EngineCore:
    """Not thread-safe: `EngineLoop` calls it from its one thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        tokenizer: Tokenizer | None,
        trace: Profiler,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.tokenizer = tokenizer
        self.stats = scheduler.stats
        self._trace = trace
        self._live: dict[Request, list[Sequence]] = {}
        self._in_flight = InFlight()
        self._masks = GrammarMaskFiller(runner.limits.max_num_seqs)
        self._validating: dict[Sequence, tuple[Event, Future[None]]] = {}  # with the last event
        self._outbox: list[Event] = []

    @property
    def busy(self) -> bool:
        return bool(self._live)

    def add(self, request: Request) -> None:
        choices = range(request.params.n)
        try:
            self._live[request] = [Sequence(request, choice) for choice in choices]
        except Exception as cause:
            error = _explained(cause)
            self._outbox += [Event(request, i, finish_reason="error", error=error) for i in choices]
            self.stats.finished["error"] += len(choices)
            return
        for sequence in self._live[request]:
            self.scheduler.add(sequence)

    def cancel(self, request: Request) -> None:
        for sequence in list(self._live.get(request, ())):
            self._release(sequence, "abort")

    def step(self, deliver: Sink) -> None:
        """Start step N+1, then read step N while the device works, then draw for N+1."""
        step = self.scheduler.schedule()
        for sequence in step.admitted:
            self.runner.admit(sequence)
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
        if matchers := [
            each.matcher
            for each, _, _, draws in chunks
            if each.matcher and draws and not each.finished
        ]:
            self._flush(deliver)  # the text need not wait for the masks
            self._masks.fill(matchers, self.runner.forward_is_done)
        flight, pairs, masks, end = InFlight(), [], {}, 0
        for chunk in chunks:
            sequence, _, size, draws = chunk
            end += size
            if sequence.slot is None:  # it ended in the step just read, so this work is surplus
                continue
            if sequence.unscored:
                flight.pieces += self._score_prompt(chunk, end - size)
            if not draws:
                continue
            if sequence.matcher is not None:
                if (mask := self._mask_or_withdraw(sequence, sequence.matcher)) is None:
                    continue
                masks[len(pairs)] = mask
            sequence.in_flight = 1
            flight.rows.append(sequence)
            pairs.append((end - 1, sequence.slot))
        if pairs:
            flight.sampled = self.runner.draw(pairs, masks)
        return flight

    def _mask_or_withdraw(self, sequence: Sequence, matcher: GrammarMatcher) -> np.ndarray | None:
        """A generation whose mask is late draws in a later step. One whose mask failed ends."""
        if (mask := matcher.mask) is None:
            self.scheduler.postpone_draw(sequence)
            return None
        sequence.missed_draw = False
        if matcher.error is not None:
            self._send(sequence, self._failure(sequence, matcher.error))
            return None
        return mask

    def _score_prompt(self, chunk: Chunk, first_index: int) -> list[ScoredPiece]:
        """Score the prompt tokens that this chunk predicts, a bounded piece at a time."""
        sequence, size = chunk.sequence, self.runner.limits.score_rows
        request, unscored = sequence.request, sequence.unscored
        due = range(unscored.start, min(unscored.stop, chunk.start + chunk.size + 1))
        sequence.unscored = unscored[len(due) :]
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
        tokens, scores = (
            flight.sampled.tokens.tolist(),
            LogprobsReader(TokenLogprobs(*flight.sampled[1:])),
        )
        now, earlier = time.monotonic(), []  # when each row had its last token
        for row, sequence in enumerate(flight.rows):
            sequence.in_flight = 0
            if sequence.finished:
                continue
            try:
                event = accept_token(sequence, tokens[row], self.tokenizer)
            except Exception as error:
                event = self._failure(sequence, error)
            if event.token_id is not None:
                if sequence.last_token_time is None:
                    self.stats.count_first_token(now - sequence.request.arrived)
                else:
                    earlier.append(sequence.last_token_time)
                sequence.last_token_time = now
                if sequence.top_logprobs is not None:
                    try:
                        event.logprob = scores.entry(row, event.token_id, sequence.top_logprobs)
                    except Exception as error:
                        sequence.top_logprobs = None
                        report_failure(self.stats, error)
            if event.finish_reason is None:
                self._outbox.append(event)
            else:
                if tokens[row] == Failure.NON_FINITE_LOGITS:
                    self.scheduler.uncache(sequence)
                self._finish(sequence, event)
        for then, count in Counter(earlier).items():
            self.stats.count_later_tokens(now - then, count)

    def _finish(self, sequence: Sequence, event: Event) -> None:
        matcher = sequence.matcher
        if event.finish_reason == "stop" and matcher and matcher.grammar.validate:
            verdict = matcher.grammar.validate(matcher.text(sequence.text.length))
            self._validating[sequence] = event, verdict
            self.scheduler.release(sequence)
        else:
            self._send(sequence, event)

    def _finish_validated(self) -> None:
        for sequence, (event, verdict) in list(self._validating.items()):
            if verdict.done():
                if error := verdict.exception():
                    logger.error("A guided reply failed validation")  # the error quotes the text
                    event.finish_reason, event.stop_reason = "error", None
                    event.error = GenerationError(f"the reply failed its last validation: {error}")
                self._send(sequence, event)

    def _send(self, sequence: Sequence, event: Event) -> None:
        self._outbox.append(event)
        if event.finish_reason:
            self.stats.request_latency.observe(time.monotonic() - sequence.request.arrived)
            self._release(sequence, event.finish_reason)

    def _failure(self, sequence: Sequence, error: Exception) -> Event:
        """Whatever goes wrong with one generation's token ends that generation alone."""
        text, error = sequence.text.flush(), _explained(error)
        return Event(
            sequence.request, sequence.choice, text=text, finish_reason="error", error=error
        )

    def _read_prompt_scores(self, piece: ScoredPiece) -> None:
        request, scores = piece.request, LogprobsReader(piece.scores)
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

    def _release(self, sequence: Sequence, reason: str) -> None:
        if self._validating.pop(sequence, None) is None:  # else it gave up its slot already
            self.scheduler.release(sequence)
        self.stats.finished[reason] += 1
        siblings = self._live[sequence.request]
        siblings.remove(sequence)
        if not siblings:
            del self._live[sequence.request]
