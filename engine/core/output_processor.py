"""Turns a step's results into outputs, and sees each request through to its last one."""

import logging
import time
from collections import Counter
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from ...sampling.errors import InvalidRequestError
from ...sampling.grammar.compiler import Grammar
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Failure, Sampled
from ...sampling.ops.verifier import REJECTED
from ..adapter import Adapter
from ..errors import GenerationError, ReplyValidationError, warn_of_lost_logprobs
from ..messages import (
    Ending,
    EngineOutput,
    EngineRequest,
    PrefillOutput,
    RequestId,
    logprob_bytes,
    to_output,
)
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Request, Sequence
from ..scheduler.slots import Rows
from ..speculation.speculator import Drafts
from ..tokenizer.tokenizer import Tokenizer
from .logprobs import NOT_A_NUMBER, pack_logprobs
from .stop_checker import StopChecker

logger = logging.getLogger(__name__)


class PromptLogprobs(NamedTuple):
    request: Request
    positions: range
    logprobs: TokenLogprobs


class SampledRows(NamedTuple):
    """The sampler's rows. A sequence has one, and another for each draft.

    Slots are reused before these are read, so each row keeps its sequence and a copy of its record.
    """

    sequences: list[Sequence]
    records: Rows
    depths: np.ndarray  # the drafts before each
    lengths: np.ndarray  # of its sequence, if its token joins that
    on_device: Sampled


@dataclass
class InFlight:
    """A step's results, still on the device."""

    rows: SampledRows | None = None
    drafts: dict[Sequence, Drafts] = field(default_factory=dict)
    prompts: list[PromptLogprobs] = field(default_factory=list)


class OutputProcessor:
    """Whatever goes wrong with one sequence ends that sequence alone."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer | None) -> None:
        self._scheduler, self._stats = scheduler, scheduler.stats
        self._stops = StopChecker(tokenizer)
        self._piece_of = tokenizer.piece if tokenizer else lambda _: b""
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
                self._send_last(sequence, _last_output(sequence, _early_ending(error)))

    def end_unstarted(self, message: EngineRequest, error: Exception | None = None) -> None:
        """As `end`, for a request that has no sequences yet."""
        ending, version = _early_ending(error), self._stats.weight_version
        self._outbox += [
            EngineOutput(message.id, choice, weight_version=version, ending=ending)
            for choice in range(message.params.n)
        ]
        self._stats.finished[ending.finish_reason] += message.params.n

    def finish_validating(self) -> None:
        wait([verdict for _, verdict in self._validating.values()])
        self._send_validated()

    def fail(self, sequence: Sequence, error: Exception) -> None:
        self._send_last(sequence, _last_output(sequence, _early_ending(error)))

    def process(self, flight: InFlight) -> None:
        """Reads a step's results. It blocks until the device has finished that step."""
        for scored in flight.prompts:
            self._read_prompt_logprobs(scored)
        if flight.rows is not None:
            self._read_tokens(flight.rows)
        self._send_validated()

    def take_outputs(self) -> list[EngineOutput]:
        outputs, self._outbox = self._outbox, []
        return outputs

    def drop_prompt_logprobs(self, request: Request, error: Exception) -> None:
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = None
            self._count_logprobs_failure(error)

    def _read_tokens(self, rows: SampledRows) -> None:
        tokens = np.asarray(rows.on_device.tokens)[: len(rows.sequences)]
        now, version, stops = time.monotonic_ns(), self._stats.weight_version, self._stops
        self._scheduler.slots.land(now)
        examined = stops.screen(tokens, rows.lengths, rows.records)
        drafted = np.zeros(len(tokens), bool)
        drafted[:-1] = (rows.depths[1:] > 0) & (tokens[1:] != REJECTED)
        # Those of the token before each; 0 for a first token, and for a row that adds none.
        times = np.where(rows.depths, now, rows.records.last_token_ns).tolist()
        piece_of, send = self._piece_of, self._outbox.append
        columns = tokens.tolist(), examined.tolist(), drafted.tolist(), self._logprobs(rows, tokens)
        for row, sequence, token, examines, was_draft, logprobs in zip(
            count(), rows.sequences, *columns
        ):
            if sequence.finished or token == REJECTED:
                times[row] = 0
                continue
            text, sequence.weight_version = sequence.detokenizer, version
            try:
                if examines and (ending := stops.ending_instead(sequence, token)):
                    times[row] = 0
                    self._finish(sequence, _last_output(sequence, ending))
                    continue
                piece, may_stop, ending = (
                    stops.examine(sequence, token) if examines else (piece_of(token), True, None)
                )
                sequence.tokens.append(token)
                offset = text.length
                new, stop_string = text.add(piece, may_stop)
                if examines or stop_string:
                    ending = ending or stops.ending_after(sequence, stop_string)
                    new += text.flush() if ending else ""
            except Exception as error:
                times[row] = 0
                if token == Failure.NON_FINITE_LOGITS:
                    self._scheduler.kv_cache.uncache(sequence)
                self.fail(sequence, error)
                continue
            request = sequence.request
            output = to_output((
                request.id, sequence.choice, token, new, piece, offset,
                logprobs, was_draft, version, None, ending,
            ))  # fmt: skip
            if not times[row]:
                self._stats.count_first_token(now / 1e9 - request.arrived)
            if ending:
                self._finish(sequence, output)
            else:
                send(output if request.prefill_reported else self._with_prefill(request, output))
        for then, later_tokens in Counter(times).items():
            if then:
                self._stats.count_later_tokens((now - then) / 1e9, later_tokens)

    def _logprobs(self, rows: SampledRows, tokens: np.ndarray) -> list[bytes]:
        """Steps that want no logprobs copy none from the device."""
        sizes = rows.records.logprob_bytes * (tokens >= 0)
        packed, cause = [b""] * len(sizes), ValueError(NOT_A_NUMBER)
        if not (wanted := np.count_nonzero(sizes)):
            return packed
        try:
            packed = pack_logprobs(TokenLogprobs(*rows.on_device[1:]), sizes)
        except Exception as error:
            cause = error
        if packed.count(b"") > len(packed) - wanted:
            for sequence, size, own in zip(rows.sequences, sizes, packed, strict=True):
                if size and not own and sequence.logprob_bytes and not sequence.finished:
                    sequence.logprob_bytes = 0
                    self._count_logprobs_failure(cause)
        return packed

    def _read_prompt_logprobs(self, scored: PromptLogprobs) -> None:
        request = scored.request
        if request.prompt_logprobs is None:
            return
        sizes = np.full(len(scored.positions), logprob_bytes(request.params.prompt_logprobs))
        try:
            if not all(packed := pack_logprobs(scored.logprobs, sizes)):
                raise ValueError(NOT_A_NUMBER)
            request.prompt_logprobs += b"".join(packed)
        except Exception as error:
            self.drop_prompt_logprobs(request, error)

    def _count_logprobs_failure(self, error: Exception) -> None:
        self._stats.logprob_failures += 1
        warn_of_lost_logprobs(error)

    def _finish(self, sequence: Sequence, output: EngineOutput) -> None:
        matcher, stopped = sequence.matcher, output.ending and output.ending.finish_reason == "stop"
        if stopped and matcher and matcher.grammar.validate:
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
                    error = ReplyValidationError(f"the reply failed its last validation: {error}")
                    output = output._replace(ending=Ending("error", error=error))
                self._send_last(sequence, output)

    def _with_prefill(self, request: Request, output: EngineOutput) -> EngineOutput:
        if request.prefill_reported:
            return output
        packed, size = request.prompt_logprobs, logprob_bytes(request.params.prompt_logprobs)
        is_whole = packed is not None and len(packed) == size * (len(request.prompt) - 1)
        # A choice can fail before the prompt is scored, so the next output reports it again.
        request.prefill_reported = not (output.ending and output.ending.error)
        prefill = PrefillOutput(request.cached_tokens, bytes(packed or b"") if is_whole else None)
        return output._replace(prefill=prefill)

    def _send_last(self, sequence: Sequence, output: EngineOutput) -> None:
        assert output.ending is not None
        self._outbox.append(self._with_prefill(sequence.request, output))
        self._stats.request_latency.observe(time.monotonic() - sequence.request.arrived)
        self._release(sequence, output.ending.finish_reason)

    def _release(self, sequence: Sequence, reason: str) -> None:
        if self._validating.pop(sequence, None) is None:  # else it has left the scheduler already
            self._scheduler.release(sequence)
        self._stats.finished[reason] += 1
        siblings = self._unfinished[sequence.request.id]
        siblings.remove(sequence)
        if not siblings:
            del self._unfinished[sequence.request.id]


def _early_ending(error: Exception | None) -> Ending:
    return Ending("error", error=_for_client(error)) if error else Ending("abort")


def _last_output(sequence: Sequence, ending: Ending) -> EngineOutput:
    """It has no token, but has the text that was held back for a stop string."""
    text, version = sequence.detokenizer.flush(), sequence.weight_version
    return EngineOutput(
        sequence.request.id, sequence.choice, text=text, weight_version=version, ending=ending
    )


def _for_client(error: Exception) -> Exception:
    """An unexpected error's text may hold a path, so only the log gets it."""
    if isinstance(error, GenerationError | InvalidRequestError):
        return error.with_traceback(None)
    logger.error("A request failed", exc_info=error)
    return GenerationError(f"the request could not be processed ({type(error).__name__})")
