"""Traces and compiles the engine's programs from shapes alone, ahead of their first call."""

import ctypes
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Traced
from tqdm import tqdm

from ...sampling.bitmask import grammar_word_count
from ..distributed.devices import free_host_memory, usable_cores
from ..distributed.sharding import REPLICATED, SHARDED
from .executor import first_state
from .input_batch import pack_pairs, pack_step
from .layout import ModelLayout
from .programs import Programs

MAX_COMPILERS = 8
COMPILER_BYTES = 2**30  # a generous allowance for each


class Tracer:
    """The arguments are described just as `Executor` passes them, so its calls find these."""

    def __init__(self, layout: ModelLayout, programs: Programs) -> None:
        self._layout, self._programs, self._limits = layout, programs, layout.limits
        self._ends = layout.shapes.ends.leaves
        self._state, self._page_table, self._last_tokens = jax.tree.map(
            lambda leaf: self._array(leaf.shape, leaf.dtype),
            jax.eval_shape(lambda: first_state(layout)),
        )
        self._hidden = self._array(
            (self._limits.max_num_batched_tokens, layout.arch.hidden_size), "float32"
        )

    def forward(self, tokens: int) -> tuple[Traced, list[Traced]]:
        """`prepare_inputs`, and a program for each run of layers."""
        layout, programs = self._layout, self._programs
        packed = pack_step([], self._limits, tokens)
        prepare_inputs = programs.prepare_inputs.trace(
            self._ends, packed, self._page_table, self._last_tokens
        )
        x, shared, _ = jax.tree.map(
            lambda leaf: self._array(leaf.shape, leaf.dtype), prepare_inputs.out_info
        )

        @functools.cache
        def trace_layers(program: jax.stages.Wrapped) -> Traced:
            group = programs.groups[programs.layers.index(program)]
            weights = [layout.shapes.layers[index].leaves for index in group]
            return program.trace(weights, x, [layout.cache] * len(group), shared)

        return prepare_inputs, [trace_layers(program) for program in programs.layers]

    def whole_forward(self, tokens: int) -> Traced:
        layout, program = self._layout, self._programs.forward
        assert program is not None
        layers = [layer.leaves for layer in layout.shapes.layers]
        step = pack_step([], self._limits, tokens), self._page_table, self._last_tokens
        return program.trace((self._ends, layers), *step, [layout.cache] * len(layers))

    def draw(self, rows: int) -> Traced:
        words = grammar_word_count(self._layout.arch.vocab_size)
        grammar = self._array((rows, words), "int32", SHARDED)
        pairs, state = pack_pairs([], rows, 0), (self._state, self._last_tokens)
        return self._programs.draw.trace(self._ends, self._hidden, pairs, grammar, *state)

    def score_prompt(self) -> Traced:
        pairs = pack_pairs([], self._limits.score_rows, 0)
        return self._programs.score_prompt.trace(self._ends, self._hidden, pairs)

    def every_bucket(self) -> Iterator[Traced]:
        for tokens in self._limits.token_buckets:
            if self._programs.forward:
                yield self.whole_forward(tokens)
            else:
                prepare_inputs, layers = self.forward(tokens)
                yield from dict.fromkeys([*layers, prepare_inputs])
        yield from map(self.draw, self._limits.row_buckets)
        yield self.score_prompt()

    def _array(self, shape: tuple[int, ...], dtype: Any, split: PartitionSpec = REPLICATED) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._layout.mesh, split))


def _compiler_count(platform: str) -> int:
    if platform == "gpu":  # its compiler times candidate kernels on the card, so it works alone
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
    """Fills JAX's own caches on several cores, where first calls would compile one at a time."""
    compile_each(Tracer(layout, programs).every_bucket(), layout.numerics.platform)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep what those threads freed, where no other thread can use it
