"""Measures at start-up how long a step takes by its size, which decides what drafts are worth."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...sampling.params import ResolvedParams
from ...sampling.rows import PreparedParams, Vocabulary
from ..limits import RESERVED_PAGE
from ..messages import EngineRequest
from ..runner.layout import ModelLayout
from ..runner.model_runner import ModelRunner
from ..scheduler.scheduler import Chunk
from ..scheduler.sequence import Request, Sequence
from ..scheduler.snapshots import StateEntries

NATIVE_SIZES = 1, 2, 4, 6, 8, 16  # the CPU kernels skip padding, so their time is no staircase
ROUNDS, ENOUGH_SECONDS = 5, 1.5


class StepTimes(NamedTuple):
    """Seconds, indexed by the number of rows."""

    step: list[float]  # the forward pass and the verifier
    draft: list[float]  # one pass of the drafter's model, and its draw

    def catching_up(self, tokens: int) -> float:
        most = len(self.draft) - 1
        return tokens * self.draft[most] / most


def measure_steps(runner: ModelRunner) -> StepTimes:
    """It writes only to the reserved page, and to slots and states that admission rewrites."""
    layout, limits = runner.executor.layout, runner.limits
    longest = min(1 + limits.max_drafts, limits.max_model_len)
    most = min(limits.row_buckets[-1], limits.max_num_batched_tokens, limits.max_num_seqs * longest)

    def step(rows: int) -> None:
        runner.forward(_made_up_chunks(layout, rows, longest))
        runner.sample([(row, 0, 0, 0) for row in range(rows)], {})

    def draft(rows: int) -> None:
        chunks = _made_up_chunks(layout.draft or layout, rows, 1)
        (runner.forward_draft if layout.draft else runner.forward_head)(chunks)
        runner.propose([(row, row, 0) for row in range(rows)])

    drafts = _curve(draft, runner, limits.max_num_seqs) if layout.draft or layout.head else []
    return StepTimes(_curve(step, runner, most), drafts)


def _curve(run: Callable[[int], None], runner: ModelRunner, most: int) -> list[float]:
    """Times a few sizes, and fills in every size up to `most`."""
    limits, native = runner.limits, runner.executor.layout.numerics.native
    wanted = NATIVE_SIZES if native else (*limits.token_buckets, *limits.row_buckets)
    sizes = sorted({min(size, most) for size in wanted})
    best, started = np.full(len(sizes), np.inf), time.perf_counter()
    for done in range(ROUNDS):
        if done > 1 and time.perf_counter() - started > ENOUGH_SECONDS:
            break
        for index, size in enumerate(sizes):
            before = time.perf_counter()
            run(size)
            runner.wait()
            best[index] = min(best[index], time.perf_counter() - before)
    best = np.minimum.accumulate(best[::-1])[::-1]  # noise only ever adds time
    rows = np.arange(1, most + 1)
    if not native:
        return [0.0, *best[np.searchsorted(sizes, rows)].tolist()]
    return [0.0, *(np.interp(rows, sizes, best) * np.maximum(rows / sizes[-1], 1)).tolist()]


def _made_up_chunks(layout: ModelLayout, tokens: int, size: int) -> list[Chunk]:
    """Their ids vary, so that a mixture of experts reads as many of them as it usually would."""
    limits, vocab_size = layout.limits, layout.arch.vocab_size
    prepared = PreparedParams(ResolvedParams(), Vocabulary(vocab_size, vocab_size))
    ids, chunks = np.random.default_rng(0).integers(vocab_size, size=tokens).tolist(), []
    for slot, first in enumerate(range(0, tokens, size)):
        own = ids[first : first + size]
        sequence = Sequence(Request(EngineRequest(prompt=own, prepared=prepared, max_tokens=1)), 0)
        sequence.slot = slot
        sequence.pages = [[RESERVED_PAGE] * limits.pages_for(size) for _ in limits.tables]
        if limits.state_entries:
            sequence.state = StateEntries(1 + slot % limits.state_entries, RESERVED_PAGE, {})
        chunks.append(Chunk(sequence, 0, len(own), True))
    return sorted(chunks, key=lambda chunk: chunk.size)
