"""Turns a step's results into outputs, and sees each request through to its last one."""

import logging
import time
from collections import Counter
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from ...sampling.errors import InvalidRequestError
from ...sampling.grammar.compiler import Grammar
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Failure, Sampled
from ...sampling.ops.verifier import REJECTED
from ..adapter import Adapter
from ..errors import GenerationError, ReplyValidationError, warn_of_lost_logprobs
from ..messages import EngineOutput, EngineRequest, PrefillOutput, RequestId
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Request, Sequence
from ..speculation.speculator import Drafts
from ..tokenizer.tokenizer import Tokenizer
from .logprobs import LogprobsReader
from .stop_checker import append_token

logger = logging.getLogger(__name__)


class PromptLogprobs(NamedTuple):
    request: Request
    positions: range
    logprobs: TokenLogprobs


@dataclass
class InFlight:
    """A step's results, still on the device. Rows name their sequences, since slots are reused."""

    rows: list[Sequence] = field(default_factory=list)  # a sequence has another for each draft
    drafts: dict[Sequence, Drafts] = field(default_factory=dict)
    sampled: Sampled | None = None
    prompts: list[PromptLogprobs] = field(default_factory=list)


class OutputProcessor:
    """Whatever goes wrong with one sequence ends that sequence alone."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer | None) -> None:
        self._scheduler, self._stats, self._tokenizer = scheduler, scheduler.stats, tokenizer
        self._unfinished: dict[RequestId, list[Sequence]] = {}
        # Constrained replies that have ended. Each one's last output waits for its validation.
        self._validating: dict[Sequence, tuple[EngineOutput, Future[None]]] = {}
        self._outbox: list[EngineOutput] = []

    @property
    def has_unfinished(self) -> bool:
        return bool(self._unfinished)

    @property
    def unfinished_ids(self) -> list[RequestId]:
        return list(self._unfinished)

    def add(
        self, message: EngineRequest, grammar: Future[Grammar] | None, adapter: Adapter | None
    ) -> None:
        """Queues a request's sequences in the scheduler. Its grammar must be done."""
        choices, version = range(message.params.n), self._stats.weight_version
        try:
            request = Request(message, grammar and grammar.result(), adapter)
            sequences = [Sequence(request, choice, version) for choice in choices]
        except Exception as error:
            self.end_unstarted(message, error)
            return
        self._unfinished[message.id] = sequences
        for sequence in sequences:
            self._scheduler.add(sequence)

    def abort(self, request_id: RequestId) -> None:
        for sequence in list(self._unfinished.get(request_id, ())):
            self._release(sequence, "abort")

    def end(self, request_id: RequestId, error: Exception | None = None) -> None:
        """Gives a request's unfinished choices their last output: `error`, or else "abort"."""
        for sequence in list(self._unfinished.get(request_id, ())):
            if sequence not in self._validating:
                self._send_last(sequence, _early_end(sequence, error))

    def end_unstarted(self, message: EngineRequest, error: Exception | None = None) -> None:
        """As `end`, for a request that has no sequences yet."""
        reason, error = ("error", _for_client(error)) if error else ("abort", None)
        version, count = self._stats.weight_version, message.params.n
        self._outbox += [
            EngineOutput(message.id, choice, [], reason, error=error, weight_version=version)
            for choice in range(count)
        ]
        self._stats.finished[reason] += count

    def finish_validating(self) -> None:
        wait([verdict for _, verdict in self._validating.values()])
        self._send_validated()

    def fail(self, sequence: Sequence, error: Exception) -> None:
        self._send_last(sequence, _early_end(sequence, error))

    def process(self, flight: InFlight) -> None:
        """Reads a step's results. It blocks until the device has finished that step."""
        for scored in flight.prompts:
            self._read_prompt_logprobs(scored)
        if flight.sampled is not None:
            self._read_tokens(flight.rows, flight.sampled)
        self._send_validated()

    def take_outputs(self) -> list[EngineOutput]:
        outputs, self._outbox = self._outbox, []
        return outputs

    def drop_prompt_logprobs(self, request: Request, error: Exception) -> None:
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = None
            self._count_logprobs_failure(error)

    def _read_tokens(self, rows: list[Sequence], sampled: Sampled) -> None:
        tokens, logprobs = sampled.tokens.tolist(), LogprobsReader(TokenLogprobs(*sampled[1:]))
        now, previous_token_times, last = time.monotonic(), [], len(rows) - 1
        version = self._stats.weight_version
        for row, sequence in enumerate(rows):
            sequence.in_flight = 0
            if sequence.finished or tokens[row] == REJECTED:
                continue
            sequence.weight_version = version
            was_draft = row < last and rows[row + 1] is sequence and tokens[row + 1] != REJECTED
            try:
                output = append_token(sequence, tokens[row], self._tokenizer)
            except Exception as error:
                output = _early_end(sequence, error)
            for token in output.tokens:
                if sequence.last_token_time is None:
                    self._stats.count_first_token(now - sequence.request.arrived)
                else:
                    previous_token_times.append(sequence.last_token_time)
                sequence.last_token_time, token.drafted = now, was_draft
                if sequence.top_logprobs is not None:
                    try:
                        token.logprob = logprobs.entry(row, token.id, sequence.top_logprobs)
                    except Exception as error:
                        sequence.top_logprobs = None
                        self._count_logprobs_failure(error)
            if output.finish_reason is None:
                self._send(sequence, output)
            else:
                if tokens[row] == Failure.NON_FINITE_LOGITS:
                    self._scheduler.kv_cache.uncache(sequence)
                self._finish(sequence, output)
        for then, count in Counter(previous_token_times).items():
            self._stats.count_later_tokens(now - then, count)

    def _read_prompt_logprobs(self, scored: PromptLogprobs) -> None:
        request, logprobs = scored.request, LogprobsReader(scored.logprobs)
        if request.prompt_logprobs is None:
            return
        try:
            request.prompt_logprobs += [
                logprobs.entry(row, request.prompt[position], request.params.prompt_logprobs or 0)
                for row, position in enumerate(scored.positions)
            ]
        except Exception as error:
            self.drop_prompt_logprobs(request, error)

    def _count_logprobs_failure(self, error: Exception) -> None:
        self._stats.logprob_failures += 1
        warn_of_lost_logprobs(error)

    def _finish(self, sequence: Sequence, output: EngineOutput) -> None:
        matcher = sequence.matcher
        if output.finish_reason == "stop" and matcher and matcher.grammar.validate:
            verdict = matcher.grammar.validate(matcher.text(sequence.detokenizer.length))
            self._validating[sequence] = output, verdict
            self._scheduler.release(sequence)
        else:
            self._send_last(sequence, output)

    def _send_validated(self) -> None:
        for sequence, (output, verdict) in list(self._validating.items()):
            if verdict.done():
                if error := verdict.exception():
                    logger.error("A guided reply failed validation")  # the error quotes the text
                    output.finish_reason, output.stop_reason = "error", None
                    output.error = ReplyValidationError(
                        f"the reply failed its last validation: {error}"
                    )
                self._send_last(sequence, output)

    def _send(self, sequence: Sequence, output: EngineOutput) -> None:
        if not (request := sequence.request).prefill_reported:
            logprobs = request.prompt_logprobs
            if output.finish_reason == "abort" and len(logprobs or ()) < len(request.prompt):
                logprobs = None  # it was cut off in mid-prompt
            output.prefill = PrefillOutput(request.cached_tokens, logprobs and list(logprobs))
            # A choice can fail before the prompt is scored, so the next output reports it again.
            request.prefill_reported = output.error is None
        output.weight_version = sequence.weight_version
        self._outbox.append(output)

    def _send_last(self, sequence: Sequence, output: EngineOutput) -> None:
        assert output.finish_reason is not None
        self._send(sequence, output)
        self._stats.request_latency.observe(time.monotonic() - sequence.request.arrived)
        self._release(sequence, output.finish_reason)

    def _release(self, sequence: Sequence, reason: str) -> None:
        if self._validating.pop(sequence, None) is None:  # else it has left the scheduler already
            self._scheduler.release(sequence)
        self._stats.finished[reason] += 1
        siblings = self._unfinished[sequence.request.id]
        siblings.remove(sequence)
        if not siblings:
            del self._unfinished[sequence.request.id]


def _early_end(sequence: Sequence, error: Exception | None) -> EngineOutput:
    reason, error = ("error", _for_client(error)) if error else ("abort", None)
    text = sequence.detokenizer.flush()
    return EngineOutput(sequence.request.id, sequence.choice, [], reason, None, text, error)


def _for_client(error: Exception) -> Exception:
    """An unexpected error's text may hold a path, so only the log gets it."""
    if isinstance(error, GenerationError | InvalidRequestError):
        return error.with_traceback(None)
    logger.error("A request failed", exc_info=error)
    return GenerationError(f"the request could not be processed ({type(error).__name__})")
