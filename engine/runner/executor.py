"""Owns the arrays on the devices, and dispatches programs. No command waits for its result."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ...sampling.bitmask import ALL_ONES, grammar_word_count
from ...sampling.defaults import ResolvedParams
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Sampled
from ...sampling.ops.state import Rows, SamplerState
from ...sampling.rows import PreparedParams, Vocabulary, stack_rows
from ...sampling.shapes import Int
from ..distributed.sharding import REPLICATED, SHARDED, host_to_device
from ..loader.assemble import Weights
from .layout import ModelLayout
from .programs import Programs


class Command(IntEnum):
    ADMIT = 0
    RECOUNT = 1
    FORWARD = 2
    DRAW = 3
    SCORE = 4


def idle_row(vocab_size: int) -> Rows:
    """Greedy, so that padding rows never switch on a costly stage."""
    return PreparedParams(ResolvedParams(temperature=0.0), Vocabulary(vocab_size, vocab_size)).row(
        []
    )


def first_state(layout: ModelLayout) -> tuple[SamplerState, Any, Any]:
    """The sampler's state, the page table and each slot's last token."""
    limits, vocab_size = layout.limits, layout.arch.vocab_size
    slots = limits.max_num_seqs + 1
    return (
        stack_rows([idle_row(vocab_size)] * slots, vocab_size),
        np.zeros((slots, limits.pages_for(limits.max_model_len)), np.int32),
        np.zeros(slots, np.int32),
    )


class Executor:
    """A command takes only int32 arrays, so other hosts can be sent them and do the same.

    Those arrays must be fresh, since JAX may read them after the call.
    """

    def __init__(self, layout: ModelLayout, programs: Programs, weights: Weights) -> None:
        self.layout = layout
        self._programs = programs
        self._end_weights = weights.ends.leaves
        self._weights = [[weights.layers[i].leaves for i in g] for g in self._programs.groups]
        cache = layout.cache
        zeros = jax.jit(lambda: jnp.zeros(cache.shape, cache.dtype), out_shardings=cache.sharding)
        self.caches = [[zeros() for _ in group] for group in self._weights]
        whole = NamedSharding(layout.mesh, REPLICATED)
        self._state, self._page_table, self._last_tokens = jax.tree.map(
            lambda leaf: host_to_device(np.array(leaf), whole), first_state(layout)
        )
        self.mask_words = grammar_word_count(layout.arch.vocab_size)
        none = np.zeros((0, 1 + self.mask_words), np.int32)
        self._no_grammar = {n: self._bitmask(none, n) for n in layout.limits.row_buckets}
        self.hidden: Any = None  # of the last forward pass
        self._commands = self._admit, self._recount, self._forward, self._draw, self._score

    def run(self, command: Command, *arrays: np.ndarray) -> Any:
        return self._commands[command](*arrays)

    def _admit(self, packed: np.ndarray) -> None:
        self._page_table, self._state = self._programs.admit(packed, self._page_table, self._state)

    def _recount(self, packed: np.ndarray) -> None:
        self._state = self._programs.recount(packed, self._state)

    def _forward(self, packed: np.ndarray) -> None:
        programs = self._programs
        if programs.forward:
            weights = self._end_weights, self._weights[0]
            self.hidden, self._page_table, self.caches[0] = programs.forward(
                weights, packed, self._page_table, self._last_tokens, self.caches[0]
            )
            return
        x, shared, self._page_table = programs.prepare_inputs(
            self._end_weights, packed, self._page_table, self._last_tokens
        )
        for index, layers in enumerate(programs.layers):
            x, self.caches[index] = layers(self._weights[index], x, self.caches[index], shared)
        self.hidden = programs.pad_hidden(x)

    def _draw(self, pairs: np.ndarray, masks: Int[np.ndarray, "n 1+words"]) -> Sampled:
        rows = len(pairs)
        grammar = self._bitmask(masks, rows) if len(masks) else self._no_grammar[rows]
        sampled, self._state, self._last_tokens = self._programs.draw(
            self._end_weights, self.hidden, pairs, grammar, self._state, self._last_tokens
        )
        return sampled

    def _score(self, pairs: np.ndarray) -> TokenLogprobs:
        return self._programs.score_prompt(self._end_weights, self.hidden, pairs)

    def _bitmask(self, masks: Int[np.ndarray, "n 1+words"], rows: int) -> jax.Array:
        """Each mask starts with its row. Built anew from all ones, so none outlives its request."""
        words = np.full((rows, self.mask_words), ALL_ONES, np.int32)
        words[masks[:, 0]] = masks[:, 1:]
        return host_to_device(words, NamedSharding(self.layout.mesh, SHARDED))
