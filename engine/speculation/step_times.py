"""Measures at start-up how long a step takes by its size, which decides what drafts are worth."""

import statistics
import time
from typing import Literal, NamedTuple

import numpy as np

from ...sampling.params import ResolvedParams
from ...sampling.rows import PreparedParams, Vocabulary
from ..limits import RESERVED_PAGE
from ..messages import EngineRequest
from ..runner.layout import ModelLayout
from ..runner.model_runner import ModelRunner
from ..scheduler.chunks import Chunk, Chunks
from ..scheduler.sequence import Request, Sequence
from ..scheduler.snapshots import StateEntries

NATIVE_SIZES = 1, 2, 4, 6, 8, 16  # the CPU kernels skip padding, so their time is no staircase
NATIVE_PROMPT = 32  # tokens that keep those kernels as busy as any more would
LONG_CONTEXT, SOME_DRAFTS = 4096, 3
ROUNDS, ENOUGH_SECONDS = 5, 3.0


class StepTimes(NamedTuple):
    """Seconds. The lists are indexed by the number of rows, and are for rows with no context."""

    step: list[float]  # the forward pass and the verifier
    draft: list[float]  # one pass of the drafter's model, and its draw
    catching_up: float = 0.0  # for each token of a prompt that the draft model reads
    # These are added for each token of context: by a row, by each draft, and by a drafter's pass.
    row_attention: float = 0.0
    draft_attention: float = 0.0
    drafter_attention: float = 0.0


class _Case(NamedTuple):
    kind: Literal["step", "draft", "prompt"]
    tokens: int
    context: int = 0


def measure_steps(runner: ModelRunner) -> StepTimes:
    """It must come before any request, since it writes to whatever slots and pages it likes."""
    layout, limits = runner.executor.layout, runner.limits
    longest = min(1 + limits.max_drafts, limits.max_model_len)
    rows = min(limits.row_buckets[-1], limits.max_num_batched_tokens, limits.max_num_seqs * longest)
    drafts = min(SOME_DRAFTS, longest - 1, rows - 1)
    context = min(LONG_CONTEXT, limits.max_model_len - 1 - drafts)
    prompt = NATIVE_PROMPT if layout.numerics.native else limits.max_num_batched_tokens
    prompt = min(prompt, limits.max_num_batched_tokens, limits.max_model_len)

    def sizes(most: int) -> list[int]:
        wanted = (
            NATIVE_SIZES if layout.numerics.native else limits.token_buckets + limits.row_buckets
        )
        return sorted({1, *(min(size, most) for size in wanted)})

    steps = [_Case("step", size) for size in sizes(rows)]
    passes = [
        _Case("draft", size) for size in sizes(limits.max_num_seqs) if layout.draft or layout.head
    ]
    others = [
        _Case("step", 1 + drafts),
        _Case("step", 1, context),
        _Case("step", 1 + drafts, context),
    ]
    others += [_Case("draft", 1, context)] * bool(passes) + [_Case("prompt", prompt)] * bool(
        layout.draft
    )
    seconds = _usual_times(runner, [*steps, *passes, *others], longest)

    def curve(cases: list[_Case], most: int) -> list[float]:
        known, counts = [case.tokens for case in cases], np.arange(1, most + 1)
        # More rows never take less time, so a dip is noise.
        best = np.minimum.accumulate([seconds[case] for case in reversed(cases)])[::-1]
        if not layout.numerics.native:
            return [0.0, *best[np.searchsorted(known, counts)].tolist()]
        return [0.0, *(np.interp(counts, known, best) * np.maximum(counts / known[-1], 1)).tolist()]

    def attention(case: _Case) -> float:
        added = seconds[case._replace(context=context)] - seconds[case]
        return max(added, 0) / max(context, 1)

    row = attention(_Case("step", 1))
    return StepTimes(
        step=curve(steps, rows),
        draft=curve(passes, limits.max_num_seqs) if passes else [],
        catching_up=seconds.get(_Case("prompt", prompt), 0) / prompt,
        row_attention=row,
        draft_attention=max(attention(_Case("step", 1 + drafts)) - row, 0) / max(drafts, 1),
        drafter_attention=attention(_Case("draft", 1)) if passes else 0,
    )


def _usual_times(runner: ModelRunner, cases: list[_Case], longest: int) -> dict[_Case, float]:
    """The cases take turns, so that a busy or a quiet moment does not decide the time of one."""
    times: dict[_Case, list[float]] = {case: [] for case in cases}
    started = time.perf_counter()
    for done in range(ROUNDS):
        if done > 1 and time.perf_counter() - started > ENOUGH_SECONDS:
            break
        for case, own in times.items():
            own.append(_time(runner, case, longest))
    return {case: statistics.median_low(own) for case, own in times.items()}


def _time(runner: ModelRunner, case: _Case, longest: int) -> float:
    (kind, tokens, context), layout = case, runner.executor.layout
    draft = None if kind == "step" else layout.draft
    size = {"step": longest, "draft": 1, "prompt": tokens}[kind]
    chunks = _made_up_chunks(draft or layout, tokens, size, context)
    if draft:
        runner.set_draft_pages(0, chunks[0].sequence.pages)
    else:
        runner.admit(chunks[0].sequence)
    started = time.perf_counter()
    if kind == "step":
        runner.forward(Chunks.of(chunks))
        runner.sample([(row, 0, 0, 0) for row in range(tokens)], {})
    else:
        (runner.forward_draft if draft else runner.forward_head)(chunks)
        runner.propose([(row, row, 0) for row in range(len(chunks))])
    runner.wait()
    return time.perf_counter() - started


def _made_up_chunks(layout: ModelLayout, tokens: int, size: int, context: int) -> list[Chunk]:
    """Their ids vary, so that a mixture of experts reads as many of them as it usually would."""
    limits, vocab_size = layout.limits, layout.arch.vocab_size
    prepared = PreparedParams(ResolvedParams(temperature=0.0), Vocabulary(vocab_size, vocab_size))
    ids, chunks = np.random.default_rng(0).integers(vocab_size, size=tokens).tolist(), []
    count = limits.pages_for(context + min(size, tokens))
    for slot, first in enumerate(range(0, tokens, size)):
        own = [0] * context + ids[first : first + size]
        sequence = Sequence(Request(EngineRequest(prompt=own, prepared=prepared, max_tokens=1)), 0)
        sequence.slot = slot
        sequence.pages = [
            [1 + column % limits.pool_sizes[table.pool] for column in range(count)]
            for table in limits.tables
        ]
        if limits.state_entries:
            sequence.state = StateEntries(1 + slot % limits.state_entries, RESERVED_PAGE, {})
        chunks.append(Chunk(sequence, context, len(own) - context, True))
    return sorted(chunks, key=lambda chunk: chunk.size)
