"""Turns the scheduler's steps into commands for the executor."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from ...sampling.errors import InvalidRequestError
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Sampled
from ...sampling.ops.state import flatten_row
from ...sampling.rows import Rows
from ..adapter import NO_ADAPTER, Adapter
from ..errors import first_line
from ..limits import Limits
from ..loader.updates import WeightSource
from ..models.lora import flatten_factors
from ..models.tensors import weight_groups
from ..scheduler.chunks import Chunk, Chunks
from ..scheduler.sequence import Sequence
from .executor import Command, Executor, idle_row
from .input_batch import (
    Pairs,
    StoppingRule,
    bucket_for,
    pack_draft_loop,
    pack_pairs,
    pack_step,
    sample_width,
    with_adapter_slots,
    with_next_ids,
)

RECOUNT_TOKENS = 1024

Broadcast = Callable[[int, tuple[np.ndarray, ...]], None]


class ModelRunner:
    def __init__(self, executor: Executor, broadcast: Broadcast) -> None:
        """`broadcast` sends each command to the other hosts."""
        self.executor = executor
        self.limits = executor.layout.limits
        self._broadcast = broadcast
        self._packed = np.zeros(0, np.int32)  # the last step
        self._adapter_slots = np.full(self.limits.max_num_seqs + 1, NO_ADAPTER)  # by slot

    def warm_up(self) -> None:
        """Runs every program at every shape, as the step will call it, on padding alone."""
        limits = self.limits
        shapes = len(limits.token_buckets) + len(limits.row_buckets) + 1
        with tqdm(total=shapes, desc="Warming up", disable=None, leave=False) as bar:
            vocab_size = self.executor.layout.arch.vocab_size
            self._write_slot(limits.padding_slot, [], idle_row(vocab_size))
            self._recount(limits.padding_slot, [])
            for bucket in limits.token_buckets:
                self._run(Command.FORWARD, pack_step([], limits, bucket))
                self.executor.hidden.block_until_ready()
                bar.update()
            for bucket in limits.row_buckets:
                self._sample([], {}, bucket).tokens.block_until_ready()
                bar.update()
            self.hold([])
            if limits.adapter_slots:
                self.write_adapter(0, Adapter({}))
            if limits.max_drafts:
                self._warm_up_drafters()
            jax.block_until_ready(self.score([]))
            bar.update()

    def admit(self, sequence: Sequence) -> None:
        """Rebuilds all of a slot from the sequence, so that nothing of its last holder remains."""
        request, output = sequence.request, sequence.output
        assert sequence.slot is not None
        row = request.prepared.row(request.prompt, output, sequence.choice)
        self._write_slot(sequence.slot, sequence.pages, row)
        self._adapter_slots[sequence.slot] = sequence.adapter_slot
        if request.prepared.uses_counts:
            for start in range(0, len(output), RECOUNT_TOKENS):
                self._recount(sequence.slot, output[start : start + RECOUNT_TOKENS])

    def forward(self, chunks: Chunks) -> None:
        self._packed = _pack(chunks, self.limits)
        self._run(Command.FORWARD, self._packed)

    def forward_is_done(self) -> bool:
        return self.executor.hidden.is_ready()

    def sample(self, pairs: Pairs, masks: Mapping[int, np.ndarray]) -> Sampled:
        """Samples a row for each (token's index in the step, slot). `masks` is keyed by row.

        With speculation, each also has the number of its slot's drafts before it, and after it.
        """
        return self._sample(pairs, masks, bucket_for(len(pairs), self.limits.row_buckets))

    def hold(self, pairs: Pairs) -> None:
        """Keeps the hidden state of each (token's index in the step, slot), to sample as `HELD`."""
        limits = self.limits
        self._run(Command.HOLD, pack_pairs(pairs, limits.max_num_seqs, limits.padding_slot))

    def score(self, pairs: Pairs, adapter_slot: int = NO_ADAPTER) -> TokenLogprobs:
        """Takes prompt logprobs for pairs of (token's index in the step, next token)."""
        rows = pack_pairs(pairs, self.limits.prompt_logprobs_rows, padding=0)
        return self._run(Command.SCORE, with_adapter_slots(rows, adapter_slot, self.limits))

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        """Other hosts are sent the factors themselves, and so need none of its files."""
        arch, lora = self.executor.layout.arch, self.executor.layout.numerics.lora
        assert lora is not None
        for index, (layer, kind) in enumerate(weight_groups(arch)):
            if len(flat := flatten_factors(adapter.factors.get(layer, {}), arch, kind, lora)):
                self._run(
                    Command.WRITE_ADAPTER, np.array([index, slot], np.int32), flat.view(np.int32)
                )

    def check_weights(self, source: WeightSource) -> None:
        """Has every host ready to load `source`. If it raises, nothing has changed."""
        self.executor.updater.incoming = source
        if error := self._run(
            Command.CHECK_WEIGHTS, np.array([*map(ord, source.path or "")], np.int32)
        ):
            message = f"cannot update from {source.path}: {first_line(error)}"
            raise InvalidRequestError("source", message)

    def load_weights(self) -> None:
        """Loads what `check_weights` was given. If it raises, the weights are not whole."""
        if error := self._run(Command.LOAD_WEIGHTS):
            raise error

    def sleep(self, *, drop_weights: bool) -> None:
        self._run(Command.SLEEP, np.array([drop_weights], np.int32))

    def wake_up(self) -> Exception | None:
        """Returns why it could not, if so."""
        return self._run(Command.WAKE_UP)

    def guess(self, guesses: list[tuple[Sequence, list[int]]]) -> None:
        """Sends the host's drafts: for each sequence, the tokens that may follow its known ones."""
        limits = self.limits
        rows = pack_pairs([], limits.max_num_seqs, limits.padding_slot, 3 + 2 * limits.max_drafts)
        for row, (sequence, tokens) in zip(rows, guesses, strict=False):
            row[: 2 + len(tokens)] = len(sequence.tokens), sequence.slot, *tokens
        self._run(Command.GUESS, rows)

    def propose(self, rows: Pairs, bucket: int | None = None) -> None:
        """Draws a draft for each (index into the drafter's output, slot, number of earlier drafts).

        A head's output is indexed by slot.
        """
        bucket = bucket or bucket_for(len(rows), self.limits.row_buckets)
        self._run(Command.PROPOSE, pack_pairs(rows, bucket, self.limits.padding_slot, 3))

    def read_drafts(self, sequence: Sequence, count: int) -> list[int]:
        """Returns the drafts that follow its known tokens. It waits only for the drafters."""
        ring, length = np.asarray(self.executor.recent.tokens)[sequence.slot], len(sequence.tokens)
        return ring.take(range(length, length + count), mode="wrap").tolist()

    def set_draft_pages(self, slot: int, pages: list[list[int]]) -> None:
        self._run(Command.DRAFT_PAGES, _pack_pages(slot, pages, self.draft_limits))

    def forward_draft(self, chunks: list[Chunk]) -> None:
        self._run(Command.DRAFT_FORWARD, _pack(Chunks.of(chunks), self.draft_limits))

    def draft_while_sure(self, passes: list[Chunk], rule: StoppingRule) -> int:
        """Runs these passes of the draft model until `rule` stops it, and waits for their count."""
        return int(self._run(Command.DRAFT_LOOP, *pack_draft_loop(passes, rule, self.draft_limits)))

    def follow_with_head(self, chunks: Chunks) -> None:
        """Runs the head over the last step's chunks, once their tokens have been sampled."""
        self._run_head(with_next_ids(self._packed, chunks, self.limits), follows=True)

    def forward_head(self, chunks: list[Chunk]) -> None:
        """Runs the head on its own last output and draft. Each chunk is one token that samples."""
        step = Chunks.of(chunks)
        self._run_head(with_next_ids(_pack(step, self.limits), step, self.limits))

    def wait(self) -> None:
        """Blocks until the device has drawn all the tokens and drafts that it was asked for."""
        self.executor.recent.tokens.block_until_ready()

    @property
    def draft_limits(self) -> Limits:
        assert self.executor.draft is not None
        return self.executor.draft.layout.limits

    def _warm_up_drafters(self) -> None:
        limits, layout = self.limits, self.executor.layout
        self.guess([])
        if layout.draft:
            self.set_draft_pages(limits.padding_slot, [])
        for bucket in limits.token_buckets:
            if layout.draft:
                self._run(Command.DRAFT_FORWARD, pack_step([], self.draft_limits, bucket))
            elif layout.head:
                self._run_head(pack_step([], limits, bucket))
        for bucket in limits.slot_buckets if layout.draft or layout.head else ():
            self.propose([], bucket)
        if layout.has_draft_loop:
            self.draft_while_sure([], StoppingRule(1, 0, 0))
        self.wait()

    def _run_head(self, packed: np.ndarray, follows: bool = False) -> None:
        self._run(Command.HEAD, packed, np.array([follows], np.int32))

    def _run(self, command: Command, *arrays: np.ndarray) -> Any:
        self._broadcast(command, arrays)
        return self.executor.run(command, *arrays)

    def _sample(self, pairs: Pairs, masks: Mapping[int, np.ndarray], bucket: int) -> Sampled:
        packed = np.empty((len(masks), 1 + self.executor.mask_words), np.int32)
        for line, (row, mask) in zip(packed, masks.items(), strict=True):
            line[0], line[1:] = row, mask
        rows = pack_pairs(pairs, bucket, self.limits.padding_slot, sample_width(self.limits))
        if self.limits.adapter_slots:
            rows = with_adapter_slots(rows, self._adapter_slots[rows[:, 1]], self.limits)
        sampled = self._run(Command.SAMPLE, rows, packed)
        sampled.tokens.copy_to_host_async()
        return sampled

    def _write_slot(self, slot: int, pages: list[list[int]], row: Rows) -> None:
        packed = np.concatenate([_pack_pages(slot, pages, self.limits), flatten_row(row)])
        self._run(Command.ADMIT, packed)

    def _recount(self, slot: int, tokens: list[int]) -> None:
        packed = np.full(1 + RECOUNT_TOKENS, -1, np.int32)
        packed[: 1 + len(tokens)] = slot, *tokens
        self._run(Command.RECOUNT, packed)


def _pack(chunks: Chunks, limits: Limits) -> np.ndarray:
    bucket = bucket_for(chunks.sizes.sum(), limits.token_buckets)
    return pack_step(chunks, limits, bucket)


def _pack_pages(slot: int, pages: list[list[int]], limits: Limits) -> np.ndarray:
    tables = np.zeros((len(limits.tables), limits.pages_for(limits.max_model_len)), np.int32)
    for table, held in enumerate(pages):
        tables[table, : len(held)] = held
    return np.concatenate([[slot], tables.reshape(-1)], dtype=np.int32)
