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
from ..distributed.sharding import PIECES, WHOLE
from .executor import first_state
from .input_batch import pack_pairs, pack_step
from .layout import Blueprint
from .programs import Programs

MAX_COMPILERS = 8
COMPILER_BYTES = 2**30  # a generous allowance for each


class Tracer:
    """The arguments are described just as `Executor` passes them, so its calls find these."""

    def __init__(self, blueprint: Blueprint, programs: Programs) -> None:
        self._blueprint, self._programs, self._limits = blueprint, programs, blueprint.limits
        self._ends = blueprint.shapes.ends.leaves
        self._state, self._page_table, self._last_tokens = jax.tree.map(
            lambda leaf: self._array(leaf.shape, leaf.dtype),
            jax.eval_shape(lambda: first_state(blueprint)),
        )
        self._hidden = self._array(
            (self._limits.step_tokens, blueprint.arch.hidden_size), "float32"
        )

    def forward(self, tokens: int) -> tuple[Traced, list[Traced]]:
        """`begin`, and a program for each run of layers."""
        blueprint, programs = self._blueprint, self._programs
        packed = pack_step([], self._limits, tokens)
        begin = programs.begin.trace(self._ends, packed, self._page_table, self._last_tokens)
        x, shared, _ = jax.tree.map(
            lambda leaf: self._array(leaf.shape, leaf.dtype), begin.out_info
        )

        @functools.cache
        def trace_layers(program: jax.stages.Wrapped) -> Traced:
            group = programs.groups[programs.layers.index(program)]
            weights = [blueprint.shapes.layers[index].leaves for index in group]
            return program.trace(weights, x, [blueprint.cache] * len(group), shared)

        return begin, [trace_layers(program) for program in programs.layers]

    def whole_forward(self, tokens: int) -> Traced:
        blueprint, program = self._blueprint, self._programs.forward
        assert program is not None
        layers = [layer.leaves for layer in blueprint.shapes.layers]
        step = pack_step([], self._limits, tokens), self._page_table, self._last_tokens
        return program.trace((self._ends, layers), *step, [blueprint.cache] * len(layers))

    def draw(self, rows: int) -> Traced:
        words = grammar_word_count(self._blueprint.arch.vocab_size)
        grammar = self._array((rows, words), "int32", PIECES)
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
                begin, layers = self.forward(tokens)
                yield from dict.fromkeys([*layers, begin])
        yield from map(self.draw, self._limits.row_buckets)
        yield self.score_prompt()

    def _array(self, shape: tuple[int, ...], dtype: Any, split: PartitionSpec = WHOLE) -> Any:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(self._blueprint.mesh, split)
        )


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


def compile_ahead(blueprint: Blueprint, programs: Programs) -> None:
    """Fills JAX's own caches on several cores, where first calls would compile one at a time."""
    compile_each(Tracer(blueprint, programs).every_bucket(), blueprint.numerics.platform)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep what those threads freed, where no other thread can use it
