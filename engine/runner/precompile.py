"""Traces and compiles the engine's programs from shapes alone, ahead of their first call."""

import ctypes
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Traced
from tqdm import tqdm

from ...sampling.bitmask import grammar_word_count
from ..distributed.devices import free_host_memory, usable_cores
from ..distributed.sharding import REPLICATED, SHARDED
from .executor import empty_page_tables, initial_head_outputs, initial_state
from .input_batch import (
    StoppingRule,
    pack_draft_loop,
    pack_pairs,
    pack_step,
    sample_width,
    with_adapter_slots,
)
from .layout import ModelLayout
from .programs import Programs

MAX_COMPILERS = 8
COMPILER_BYTES = 2**30  # a generous allowance of host memory for each compiler thread


class Tracer:
    """Traces the programs on abstract arguments.

    Their shapes and shardings must match what `Executor` passes, or its calls would compile again.
    """

    def __init__(self, layout: ModelLayout, programs: Programs) -> None:
        self._layout, self._programs, self._limits = layout, programs, layout.limits
        self._caches: Any = layout.buffers
        self._embed_and_head = layout.shapes.embed_and_head.leaves
        self._head = layout.head.shapes.leaves if layout.head else []
        layers = [layer.leaves for layer in layout.shapes.layers]
        self._weights = programs.arrange(self._embed_and_head, layers, self._head)
        state = jax.eval_shape(lambda: initial_state(layout))
        self._state, self._recent, self._held = self._replicated(state)
        self._page_tables = self._replicated(empty_page_tables(layout))
        self._hidden = self._array(
            (self._limits.token_buckets[-1], layout.arch.hidden_size), "float32"
        )
        self._head_outputs = self._replicated(initial_head_outputs(layout))
        self._draft = layout.draft and programs.draft and Tracer(layout.draft, programs.draft)

    def forward(self, tokens: int) -> list[Traced]:
        """The programs of a forward pass in the order of their calls. Shared ones are repeated."""
        traced: dict[Any, Traced] = {}
        calls: list[Traced] = []

        def trace(program: Any, *args: Any) -> Any:
            if program not in traced:
                traced[program] = program.trace(*args)
            calls.append(traced[program])
            outputs = calls[-1].out_info
            return jax.tree.map(lambda x: self._array(x.shape, x.dtype, x.sharding.spec), outputs)

        self._programs.forward(
            trace,
            self._weights,
            pack_step([], self._limits, tokens),
            self._page_tables,
            self._recent,
            self._caches,
        )
        return calls

    def sample(self, rows: int) -> Traced:
        words = grammar_word_count(self._layout.arch.vocab_size)
        grammar = self._array((rows, words), "int32", SHARDED)
        pairs = pack_pairs([], rows, 0, sample_width(self._limits))
        pairs, state = with_adapter_slots(pairs, 0, self._limits), (self._state, self._recent)
        return self._programs.sample.trace(
            self._embed_and_head, self._hidden, self._held, pairs, grammar, *state
        )

    def score_prompt(self) -> Traced:
        pairs = pack_pairs([], self._limits.prompt_logprobs_rows, 0)
        pairs = with_adapter_slots(pairs, 0, self._limits)
        return self._programs.score_prompt.trace(self._embed_and_head, self._hidden, pairs)

    def drafter_forward(self, tokens: int) -> list[Traced]:
        """The programs of a pass of the draft model or of the head, if there is either."""
        layout, limits = self._layout, self._limits
        if not layout.head:
            return self._draft.forward(tokens) if self._draft else []
        shape = limits.token_buckets[-1], layout.head.arch.hidden_size
        traced = self._programs.run_head.trace(
            *(self._embed_and_head, self._head, pack_step([], limits, tokens), self._page_tables),
            *(self._recent, self._array(shape, "float32"), np.zeros(1, np.int32)),
            *(self._recent.rejected, self._head_outputs),
            self._caches[layout.cache.places[-1].buffer],
        )
        return [traced]

    def propose(self, rows: int) -> Traced:
        ends = (self._draft or self)._embed_and_head
        hidden = self._draft._hidden if self._draft else self._head_outputs
        return self._programs.propose.trace(
            ends, self._head, hidden, pack_pairs([], rows, 0, 3), self._state, self._recent
        )

    def every_bucket(self) -> Iterator[Traced]:
        for tokens in self._limits.token_buckets:
            yield from dict.fromkeys(self.forward(tokens) + self.drafter_forward(tokens))
        if self._layout.head or self._draft:
            yield from map(self.propose, self._limits.slot_buckets)
        if (loop := self._programs.draft_loop) and (draft := self._draft):
            arrays = pack_draft_loop([], StoppingRule(1, 0, 0), draft._limits)
            state = self._state, self._recent, draft._page_tables, draft._caches
            yield loop.trace(draft._weights, *arrays, *state)
        yield from map(self.sample, self._limits.row_buckets)
        yield self.score_prompt()

    def _replicated(self, shapes: Any) -> Any:
        return jax.tree.map(lambda leaf: self._array(leaf.shape, leaf.dtype), shapes)

    def _array(self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = REPLICATED) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._layout.mesh, spec))


def _compiler_count(platform: str) -> int:
    if platform == "gpu":  # autotuning times kernels on the card, so compilations must not overlap
        return 1
    return max(1, min(MAX_COMPILERS, usable_cores(), free_host_memory() // COMPILER_BYTES))


def compile_each(traced: Iterable[Traced], platform: str) -> list[Compiled]:
    pool = ThreadPoolExecutor(_compiler_count(platform), "tokenloom-ahead")
    try:
        jobs = [pool.submit(each.lower().compile) for each in traced]
        return [job.result() for job in tqdm(jobs, desc="Compiling", disable=None, leave=False)]
    finally:
        pool.shutdown(cancel_futures=True)


def compile_ahead(layout: ModelLayout, programs: Programs) -> None:
    """Fill JAX's compilation caches in parallel. First calls would compile one at a time."""
    compile_each(Tracer(layout, programs).every_bucket(), layout.numerics.platform)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep the compilers' freed memory in their threads' own arenas
