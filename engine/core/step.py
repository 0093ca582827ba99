"""One step of the engine, with the host's work overlapped with the device's."""

import time
from collections.abc import Iterable
from concurrent.futures import Future

import numpy as np

from ...sampling.errors import invalid
from ...sampling.grammar.compiler import Grammar, GrammarCompiler
from ..adapter import Adapter
from ..client import Sink
from ..messages import EngineRequest, RequestId
from ..runner.input_batch import HELD
from ..runner.model_runner import ModelRunner
from ..runner.profiler import Profiler
from ..scheduler.chunks import Chunk, Chunks
from ..scheduler.scheduler import Scheduler, SchedulerOutput
from ..scheduler.sequence import Sequence
from ..speculation.speculator import Drafts, Speculator
from ..tokenizer.tokenizer import Tokenizer
from .grammar_masks import POLL_SECONDS, GrammarMaskFiller
from .output_processor import InFlight, OutputProcessor, PromptLogprobs, SampledRows


class EngineCore:
    """It is not thread-safe: `EngineLoop` calls it from its one thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        tokenizer: Tokenizer | None,
        grammars: GrammarCompiler,
        profiler: Profiler,
        speculator: Speculator | None = None,
    ) -> None:
        self.speculator = speculator
        self.scheduler = scheduler
        self.runner = runner
        self.stats = scheduler.stats
        self._grammars, self._profiler = grammars, profiler
        self._outputs = OutputProcessor(scheduler, tokenizer)
        self._masks = GrammarMaskFiller(runner.limits.max_num_seqs)
        self._in_flight = InFlight()
        # Requests whose grammars left the cache between `CompileGrammar` and their submission.
        self._compiling: dict[RequestId, tuple[EngineRequest, Future[Grammar], Adapter | None]] = {}
        self.adapters: dict[str, Adapter] = {}  # a request keeps its own, even once it is unloaded
        self.held_back = 0  # choices that wait for an operation, before they are added

    @property
    def busy(self) -> bool:
        return self._outputs.has_unfinished or bool(self._compiling)

    @property
    def unfinished_ids(self) -> list[RequestId]:
        return [*self._outputs.unfinished_ids, *self._compiling]

    def add(self, request: EngineRequest) -> None:
        grammar, adapter = None, self.adapters.get(request.lora or "")
        if request.lora is not None and adapter is None:
            self.refuse(request, invalid("lora", f" {request.lora!r} has been unloaded"))
            return
        if constraint := request.params.structured_outputs:
            grammar = self._grammars.compile(constraint, request.structure, request.grammar)
        if grammar is None or grammar.done():
            self._outputs.add(request, grammar, adapter)
        else:
            self._compiling[request.id] = request, grammar, adapter

    def refuse(self, request: EngineRequest, error: Exception | None = None) -> None:
        """Ends a request in place of adding it: with `error`, or else as aborted."""
        self._outputs.end_unstarted(request, error)

    def abort(self, request_id: RequestId) -> None:
        if request_id in self._compiling:
            request, grammar, _ = self._compiling.pop(request_id)
            grammar.cancel()
            self.stats.finished["abort"] += request.params.n
        self._outputs.abort(request_id)

    def end(self, request_ids: Iterable[RequestId], error: Exception | None = None) -> None:
        """Unlike `abort`, this gives each choice a last output: `error`, or else "abort"."""
        for request_id in request_ids:
            if request_id in self._compiling:
                request, grammar, _ = self._compiling.pop(request_id)
                grammar.cancel()
                self.refuse(request, error)
            self._outputs.end(request_id, error)

    def suspend(self) -> None:
        """Reads the step in flight, and takes every sequence off the device."""
        self._read()
        self._outputs.finish_validating()
        self.scheduler.suspend()

    def reset_prefix_cache(self) -> None:
        self.scheduler.kv_cache.reset_prefix_cache()
        for drafter in self.speculator.drafters if self.speculator else ():
            drafter.reset_prefix_cache()

    def flush(self, deliver: Sink) -> None:
        self.scheduler.update_gauges(self.held_back)
        deliver(self._outputs.take_outputs())

    def step(self, deliver: Sink) -> None:
        """Starts step N+1, reads step N's tokens while the device works, then samples for N+1."""
        self._add_compiled()
        speculator = self.speculator
        if speculator and speculator.wants_tokens_first:
            self._read()
            self.flush(deliver)  # these tokens must not wait for a draft model's passes
        step = self.scheduler.schedule()
        for slot, adapter in step.adapters.items():
            self.runner.write_adapter(slot, adapter)
        for sequence in step.admitted:
            self.runner.admit(sequence)
        drafts = speculator.draft(step) if speculator else {}
        if step.chunks:
            self._profiler.before_step()
            self.runner.forward(step.chunks)
        self._read()
        self._fill_masks(step.chunks, drafts, deliver)
        self._in_flight = self._sample(step, drafts)
        if speculator:
            speculator.follow(step)
        self.flush(deliver)
        if not (step.chunks or step.resumed) and self.busy:  # all wait for a grammar's threads
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self._masks.close()
        if self.speculator:
            self.speculator.close()
        self._profiler.close()

    def _add_compiled(self) -> None:
        for request, grammar, adapter in list(self._compiling.values()):
            if grammar.done():
                del self._compiling[request.id]
                self._outputs.add(request, grammar, adapter)

    def _read(self) -> None:
        flight, self._in_flight = self._in_flight, InFlight()
        if flight.drafts and flight.rows and self.speculator:
            tokens = flight.rows.on_device.tokens.tolist()
            for sequence, drafts in flight.drafts.items():
                self.speculator.settle(
                    sequence, drafts, tokens[drafts.rows.start : drafts.rows.stop]
                )
        self._outputs.process(flight)

    def _fill_masks(self, chunks: Chunks, drafts: dict[Sequence, Drafts], deliver: Sink) -> None:
        table = self.scheduler.slots
        guided = table.sequences[chunks.slots[chunks.samples & table.guided[chunks.slots] > 0]]
        if matchers := {sequence: sequence.matcher for sequence in guided.tolist()}:
            self.flush(deliver)  # step N's text need not wait for the masks
            self._masks.fill(list(matchers.values()), self.runner.forward_is_done)
            expected = {}
            for sequence, own in drafts.items():
                if (matcher := matchers.get(sequence)) and matcher.mask is not None:
                    own.tokens = expected[matcher] = self.runner.read_drafts(sequence, own.count)
            if expected:
                self._masks.look_ahead(expected, self.runner.forward_is_done)

    def _sample(self, step: SchedulerOutput, drafts: dict[Sequence, Drafts]) -> InFlight:
        flight, chunks, table = InFlight(), step.chunks, self.scheduler.slots
        # These are by slot. A sequence that ended in the step just read gets no rows.
        indices, drafted, counts = np.zeros((3, len(table.sequences)), np.int64)
        indices[chunks.slots] = chunks.sizes.cumsum() - 1
        for sequence, chunk in step.prefills.items():
            if sequence.pending_prompt_logprobs and sequence.slot is not None:
                flight.prompts += self._score_prompt(chunk, indices[sequence.slot] + 1 - chunk.size)
        counts[chunks.slots] = chunks.samples & (table.max_length[chunks.slots] > 0)
        for sequence in step.resumed:
            if sequence.slot is not None:
                indices[sequence.slot], counts[sequence.slot] = HELD, 1
        for sequence, own in drafts.items():
            if sequence.slot is not None:
                drafted[sequence.slot] = own.count
        indices -= drafted
        counts += drafted
        masks, late = self._take_masks(drafts, counts)

        firsts = counts.cumsum() - counts
        for sequence, own in drafts.items():
            if (slot := sequence.slot) is not None and counts[slot]:
                own.rows = range(firsts[slot], firsts[slot] + counts[slot])
                flight.drafts[sequence] = own
        if len(slots := np.arange(len(counts)).repeat(counts)):
            depths, drafted = np.arange(len(slots)) - firsts[slots], drafted[slots]
            table.dispatch(slots, 1 + drafted)
            by_row = {}
            for slot, own in masks.items():
                by_row.update(enumerate(own, firsts[slot]))
            rows = np.array([indices[slots] + depths, slots, depths, drafted - depths])
            sampled, records = self.runner.sample(rows.T, by_row), table.copy_of(slots)
            lengths = records.num_computed_tokens + 1 - rows[3]
            sequences = table.sequences[slots].tolist()
            flight.rows = SampledRows(sequences, records, depths, lengths, sampled)
        if late:  # a recurrent state has moved on, so their last tokens cannot be computed again
            self.runner.hold([(indices[slot], slot) for slot in late])
        return flight

    def _take_masks(
        self, drafts: dict[Sequence, Drafts], counts: np.ndarray
    ) -> tuple[dict[int, list[np.ndarray]], list[int]]:
        """Returns the guided slots' masks, and the slots whose masks are late.

        It cuts `counts`, each slot's rows of the sampler, to those that have a mask. Drafts beyond
        a grammar's last mask are not verified, and count as rejected.
        """
        table, masks, late = self.scheduler.slots, {}, []
        for sequence in table.sequences[table.guided * counts > 0].tolist():
            matcher, slot, own = sequence.matcher, sequence.slot, drafts.get(sequence)
            sequence.mask_was_late = (mask := matcher.mask) is None
            if mask is None:
                late.append(slot)
                if own and self.speculator:  # only its first token's hidden state is kept
                    self.speculator.settle(sequence, own, drawn=[])
            elif matcher.error is not None:
                self._outputs.fail(sequence, matcher.error)
            else:
                masks[slot] = [mask, *(matcher.draft_masks if own else ())]
            counts[slot] = len(masks.get(slot, ()))
        return masks, late

    def _score_prompt(self, chunk: Chunk, first_index: int) -> list[PromptLogprobs]:
        """Dispatches logprobs for the prompt tokens that this chunk predicts, some at a time.

        `first_index` is where the chunk starts among the step's tokens.
        """
        sequence, size = chunk.sequence, self.runner.limits.prompt_logprobs_rows
        request, pending = sequence.request, sequence.pending_prompt_logprobs
        due = range(pending.start, min(pending.stop, chunk.start + chunk.size + 1))
        sequence.pending_prompt_logprobs = pending[len(due) :]
        scored = []
        try:
            for start in range(0, len(due), size):
                positions = due[start : start + size]
                pairs = [(first_index + p - 1 - chunk.start, request.prompt[p]) for p in positions]
                logprobs = self.runner.score(pairs, sequence.adapter_slot)
                scored.append(PromptLogprobs(request, positions, logprobs))
        except Exception as error:
            self._outputs.drop_prompt_logprobs(request, error)
        return scored
