"""Owns the arrays on the devices, and dispatches programs. No command waits for its result."""

import operator
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ...sampling.bitmask import ALL_ONES, grammar_word_count
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import Sampled
from ...sampling.ops.state import SamplerState, stack_rows
from ...sampling.params import ResolvedParams
from ...sampling.rows import PreparedParams, Rows, Vocabulary
from ...sampling.shapes import Int
from ..distributed.sharding import REPLICATED, SHARDED, host_to_device
from ..loader.assemble import Weights
from .layout import ModelLayout
from .programs import Programs


class Command(IntEnum):
    """What the executor can be told to do. The leader sends these numbers to its followers."""

    ADMIT = 0
    RECOUNT = 1
    FORWARD = 2
    SAMPLE = 3
    SCORE = 4
    HOLD = 5


def idle_row(vocab_size: int) -> Rows:
    """An unused slot's sampler row. It is greedy, so padding never switches on a costly stage."""
    greedy = PreparedParams(ResolvedParams(temperature=0.0), Vocabulary(vocab_size, vocab_size))
    return greedy.row([])


def initial_state(layout: ModelLayout) -> tuple[SamplerState, list[Any], Any, Any]:
    """An idle engine's sampler state, page tables, last tokens and held hidden states, by slot."""
    limits, vocab_size = layout.limits, layout.arch.vocab_size
    slots = limits.max_num_seqs + 1  # one more for padding
    return (
        stack_rows([idle_row(vocab_size)] * slots, vocab_size),
        [
            np.zeros((slots, limits.pages_for(limits.max_model_len)), np.int32)
            for _ in limits.tables
        ],
        np.zeros(slots, np.int32),
        np.zeros((slots, layout.arch.hidden_size), np.float32),
    )


class Executor:
    """Runs commands on this host's devices.

    A command's arguments are all int32 arrays, so that other hosts can be sent them and replay it.
    The caller must not write to them afterwards, since JAX may read them after `run` returns.
    """

    def __init__(self, layout: ModelLayout, programs: Programs, weights: Weights) -> None:
        self.layout = layout
        self._programs = programs
        self._embed_and_head = weights.embed_and_head.leaves
        self._layer_weights = [
            [weights.layers[i].leaves for i in group.layers] for group in programs.layer_groups
        ]
        zeros = jax.jit(
            jnp.zeros, static_argnums=(0, 1), out_shardings=NamedSharding(layout.mesh, SHARDED)
        )
        self.caches = jax.tree.map(lambda array: zeros(array.shape, array.dtype), layout.buffers)
        replicated = NamedSharding(layout.mesh, REPLICATED)
        self._state, self._page_tables, self._last_tokens, self._held = jax.tree.map(
            lambda leaf: host_to_device(np.array(leaf), replicated), initial_state(layout)
        )
        self.mask_words = grammar_word_count(layout.arch.vocab_size)
        no_masks = np.zeros((0, 1 + self.mask_words), np.int32)
        self._no_grammar = {n: self._bitmask(no_masks, n) for n in layout.limits.row_buckets}
        self.hidden: Any = None  # the hidden states of the last forward pass
        self._commands = (
            self._admit,
            self._recount,
            self._forward,
            self._sample,
            self._score,
            self._hold,
        )

    def run(self, command: Command, *arrays: np.ndarray) -> Any:
        return self._commands[command](*arrays)

    def _admit(self, packed: np.ndarray) -> None:
        self._page_tables, self._state = self._programs.admit(
            packed, self._page_tables, self._state
        )

    def _recount(self, packed: np.ndarray) -> None:
        self._state = self._programs.recount(packed, self._state)

    def _forward(self, packed: np.ndarray) -> None:
        self.hidden, self._page_tables, self.caches = self._programs.forward(
            operator.call,
            self._embed_and_head,
            self._layer_weights,
            packed,
            self._page_tables,
            self._last_tokens,
            self.caches,
        )

    def _sample(self, pairs: np.ndarray, masks: Int[np.ndarray, "n 1+words"]) -> Sampled:
        rows = len(pairs)
        grammar = self._bitmask(masks, rows) if len(masks) else self._no_grammar[rows]
        sampled, self._state, self._last_tokens = self._programs.sample(
            *(self._embed_and_head, self.hidden, self._held, pairs, grammar),
            *(self._state, self._last_tokens),
        )
        return sampled

    def _score(self, pairs: np.ndarray) -> TokenLogprobs:
        return self._programs.score_prompt(self._embed_and_head, self.hidden, pairs)

    def _hold(self, pairs: np.ndarray) -> None:
        self._held = self._programs.hold(self.hidden, pairs, self._held)

    def _bitmask(self, masks: Int[np.ndarray, "n 1+words"], rows: int) -> jax.Array:
        """The batch's grammar bitmask, [rows, words]. Each of `masks` starts with its row's index.

        It is built anew from all ones in each step, so that no mask outlives its request.
        """
        words = np.full((rows, self.mask_words), ALL_ONES, np.int32)
        words[masks[:, 0]] = masks[:, 1:]
        return host_to_device(words, NamedSharding(self.layout.mesh, SHARDED))
