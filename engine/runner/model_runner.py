"""Turns the scheduler's steps into commands for the executor."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Sampled
from ...sampling.ops.state import flatten_row
from ...sampling.rows import Rows
from ..scheduler.scheduler import Chunk
from ..scheduler.sequence import Sequence
from .executor import Command, Executor, idle_row
from .input_batch import bucket_for, pack_pairs, pack_step

RECOUNT_TOKENS = 1024

Pairs = list[tuple[int, int]]
Broadcast = Callable[[int, tuple[np.ndarray, ...]], None]


class ModelRunner:
    def __init__(self, executor: Executor, broadcast: Broadcast) -> None:
        """`broadcast` sends each command to the other hosts."""
        self.executor = executor
        self.limits = executor.layout.limits
        self._broadcast = broadcast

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
            jax.block_until_ready(self.score([]))
            bar.update()

    def admit(self, sequence: Sequence) -> None:
        """Rebuilds all of a slot from the sequence, so that nothing of its last holder remains."""
        request, output = sequence.request, sequence.output
        assert sequence.slot is not None
        row = request.prepared.row(request.prompt, output, sequence.choice)
        self._write_slot(sequence.slot, sequence.pages, row)
        if request.prepared.uses_counts:
            for start in range(0, len(output), RECOUNT_TOKENS):
                self._recount(sequence.slot, output[start : start + RECOUNT_TOKENS])

    def forward(self, chunks: list[Chunk]) -> None:
        bucket = bucket_for(sum(chunk.size for chunk in chunks), self.limits.token_buckets)
        self._run(Command.FORWARD, pack_step(chunks, self.limits, bucket))

    def forward_is_done(self) -> bool:
        return self.executor.hidden.is_ready()

    def sample(self, pairs: Pairs, masks: Mapping[int, np.ndarray]) -> Sampled:
        """Samples a row for each (token's index in the step, slot). `masks` is keyed by row."""
        return self._sample(pairs, masks, bucket_for(len(pairs), self.limits.row_buckets))

    def hold(self, pairs: Pairs) -> None:
        """Keeps the hidden state of each (token's index in the step, slot), to sample as `HELD`."""
        limits = self.limits
        self._run(Command.HOLD, pack_pairs(pairs, limits.max_num_seqs, limits.padding_slot))

    def score(self, pairs: Pairs) -> TokenLogprobs:
        """Takes prompt logprobs for pairs of (token's index in the step, next token)."""
        return self._run(
            Command.SCORE, pack_pairs(pairs, self.limits.prompt_logprobs_rows, padding=0)
        )

    def _run(self, command: Command, *arrays: np.ndarray) -> Any:
        self._broadcast(command, arrays)
        return self.executor.run(command, *arrays)

    def _sample(self, pairs: Pairs, masks: Mapping[int, np.ndarray], bucket: int) -> Sampled:
        packed = np.empty((len(masks), 1 + self.executor.mask_words), np.int32)
        for line, (row, mask) in zip(packed, masks.items(), strict=True):
            line[0], line[1:] = row, mask
        sampled = self._run(
            Command.SAMPLE, pack_pairs(pairs, bucket, self.limits.padding_slot), packed
        )
        sampled.tokens.copy_to_host_async()
        return sampled

    def _write_slot(self, slot: int, pages: list[list[int]], row: Rows) -> None:
        limits = self.limits
        tables = np.zeros((len(limits.tables), limits.pages_for(limits.max_model_len)), np.int32)
        for table, held in enumerate(pages):
            tables[table, : len(held)] = held
        packed = np.concatenate([[slot], tables.reshape(-1), flatten_row(row)], dtype=np.int32)
        self._run(Command.ADMIT, packed)

    def _recount(self, slot: int, tokens: list[int]) -> None:
        packed = np.full(1 + RECOUNT_TOKENS, -1, np.int32)
        packed[: 1 + len(tokens)] = slot, *tokens
        self._run(Command.RECOUNT, packed)
