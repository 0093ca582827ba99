"""Owns the arrays on the devices, and dispatches programs. No step waits for its result."""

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
from ..loader.assemble import FlatModule, Weights
from .layout import Leaves, ModelLayout
from .programs import Programs
from .programs.recent import Recent, ring_size
from .weight_updates import WeightUpdater, free


class Command(IntEnum):
    """What the executor can be told to do. The leader sends these numbers to its followers."""

    ADMIT = 0
    RECOUNT = 1
    FORWARD = 2
    SAMPLE = 3
    SCORE = 4
    HOLD = 5
    GUESS = 6
    PROPOSE = 7
    DRAFT_PAGES = 8
    DRAFT_FORWARD = 9
    HEAD = 10
    DRAFT_LOOP = 11
    WRITE_ADAPTER = 12
    CHECK_WEIGHTS = 13
    LOAD_WEIGHTS = 14
    SLEEP = 15
    WAKE_UP = 16


def idle_row(vocab_size: int) -> Rows:
    """An unused slot's sampler row. It is greedy, so padding never switches on a costly stage."""
    greedy = PreparedParams(ResolvedParams(temperature=0.0), Vocabulary(vocab_size, vocab_size))
    return greedy.row([])


def empty_page_tables(layout: ModelLayout) -> list[Any]:
    limits = layout.limits
    shape = limits.max_num_seqs + 1, limits.pages_for(limits.max_model_len)
    return [np.zeros(shape, np.int32) for _ in limits.tables]


def initial_state(layout: ModelLayout) -> tuple[SamplerState, Any, Any]:
    """An idle engine's sampler state, recent tokens and held hidden states."""
    limits, vocab_size = layout.limits, layout.arch.vocab_size
    slots = limits.max_num_seqs + 1  # one more for padding
    zeros: Any = np.zeros
    return (
        stack_rows([idle_row(vocab_size)] * slots, vocab_size),
        Recent(zeros((slots, ring_size(limits)), np.int32), zeros(slots, np.int32)),
        np.zeros((slots, layout.arch.hidden_size), np.float32),
    )


def initial_head_outputs(layout: ModelLayout) -> Any:
    size = layout.head.arch.hidden_size if layout.head else 0
    return np.zeros((layout.limits.max_num_seqs + 1, size), np.float32)


def _replicate(arrays: Any, layout: ModelLayout) -> Any:
    replicated = NamedSharding(layout.mesh, REPLICATED)
    return jax.tree.map(lambda leaf: host_to_device(np.array(leaf), replicated), arrays)


class LoadedModel:
    """The weights, the cache and the page tables of the served model, or of its draft model."""

    def __init__(
        self, layout: ModelLayout, programs: Programs, weights: Weights, head: Leaves
    ) -> None:
        self.layout, self.programs = layout, programs
        # `weights` holds these same lists, so a group is replaced by refilling its list.
        self.groups = [each.leaves for each in (weights.embed_and_head, *weights.layers)]
        self.weights = programs.arrange(self.groups[0], self.groups[1:], head)
        self._zeros = jax.jit(
            jnp.zeros, static_argnums=(0, 1), out_shardings=NamedSharding(layout.mesh, SHARDED)
        )
        self.allocate_cache()
        self.page_tables = _replicate(empty_page_tables(layout), layout)
        self.hidden: Any = None  # the hidden states of the last forward pass
        self.features: Any = None  # what a head reads of that pass

    def allocate_cache(self) -> None:
        self.caches = jax.tree.map(lambda x: self._zeros(x.shape, x.dtype), self.layout.buffers)

    def forward(self, packed: np.ndarray, recent: Recent) -> None:
        (self.hidden, self.features), self.page_tables, self.caches = self.programs.forward(
            operator.call, self.weights, packed, self.page_tables, recent, self.caches
        )


class Executor(LoadedModel):
    """Runs commands on this host's devices.

    A command's arguments are all int32 arrays, so that other hosts can be sent them and replay it.
    The caller must not write to them afterwards, since JAX may read them after `run` returns.
    """

    def __init__(
        self,
        layout: ModelLayout,
        programs: Programs,
        weights: Weights,
        drafter: Weights | FlatModule | None = None,
        updater: WeightUpdater | None = None,
    ) -> None:
        """`drafter` has the weights of the draft model or of the head, as `layout` has either."""
        head = drafter.leaves if isinstance(drafter, FlatModule) else []
        super().__init__(layout, programs, weights, head)
        self._updater = updater
        self.draft: LoadedModel | None = None
        if isinstance(drafter, Weights) and layout.draft and programs.draft:
            self.draft = LoadedModel(layout.draft, programs.draft, drafter, [])
        state, recent, held = initial_state(layout)
        self._state, self.recent, self._held, self._head_outputs = _replicate(
            (state, recent, held, initial_head_outputs(layout)), layout
        )
        self._moved_back = self.recent.rejected  # as the last forward pass saw it
        self.mask_words = grammar_word_count(layout.arch.vocab_size)
        no_masks = np.zeros((0, 1 + self.mask_words), np.int32)
        self._no_grammar = {n: self._bitmask(no_masks, n) for n in layout.limits.row_buckets}

    @property
    def updater(self) -> WeightUpdater:
        assert self._updater is not None
        return self._updater

    def run(self, command: Command, *arrays: np.ndarray) -> Any:
        return _HANDLERS[command](self, *arrays)

    def _admit(self, packed: np.ndarray) -> None:
        self.page_tables, self._state = self.programs.admit(packed, self.page_tables, self._state)

    def _recount(self, packed: np.ndarray) -> None:
        self._state = self.programs.recount(packed, self._state)

    def _forward(self, packed: np.ndarray) -> None:
        self._moved_back = self.recent.rejected
        self.forward(packed, self.recent)

    def _sample(self, pairs: np.ndarray, masks: Int[np.ndarray, "n 1+words"]) -> Sampled:
        rows = len(pairs)
        grammar = self._bitmask(masks, rows) if len(masks) else self._no_grammar[rows]
        sampled, self._state, self.recent = self.programs.sample(
            *(self.weights.embed_and_head, self.hidden, self._held, pairs, grammar),
            *(self._state, self.recent),
        )
        return sampled

    def _score(self, pairs: np.ndarray) -> TokenLogprobs:
        return self.programs.score_prompt(self.weights.embed_and_head, self.hidden, pairs)

    def _hold(self, pairs: np.ndarray) -> None:
        self._held = self.programs.hold(self.hidden, pairs, self._held)

    def _guess(self, rows: np.ndarray) -> None:
        self.recent = self.programs.guess(rows, self._state.rows.position, self.recent)

    def _propose(self, rows: np.ndarray) -> None:
        ends, _, head = (self.draft or self).weights
        hidden = self.draft.hidden if self.draft else self._head_outputs
        self.recent = self.programs.propose(ends, head, hidden, rows, self._state, self.recent)

    def _draft_pages(self, packed: np.ndarray) -> None:
        assert self.draft is not None
        self.draft.page_tables = self.draft.programs.set_pages(packed, self.draft.page_tables)

    def _draft_forward(self, packed: np.ndarray) -> None:
        assert self.draft is not None
        self.draft.forward(packed, self.recent)

    def _draft_loop(self, *arrays: np.ndarray) -> jax.Array:
        draft = self.draft
        assert self.programs.draft_loop is not None
        assert draft is not None
        count, self.recent, draft.page_tables, draft.caches = self.programs.draft_loop(
            draft.weights, *arrays, self._state, self.recent, draft.page_tables, draft.caches
        )
        return count

    def _head(self, packed: np.ndarray, follows: Int[np.ndarray, "1"]) -> None:
        # A pass that follows the model's step moves its rows back as far as that step did.
        recent = self.recent._replace(rejected=self._moved_back) if follows[0] else self.recent
        ends, _, head = self.weights
        buffer = self.layout.cache.places[-1].buffer
        self._head_outputs, self.page_tables, self.caches[buffer] = self.programs.run_head(
            *(ends, head, packed, self.page_tables, recent, self.features, follows),
            *(self.recent.rejected, self._head_outputs, self.caches[buffer]),
        )

    def _write_adapter(self, place: Int[np.ndarray, "2"], words: np.ndarray) -> None:
        """`place` is a weight group's index and a slot. `words` are the bits of its factors."""
        group, program = self.groups[place[0]], self.programs.write_adapter[place[0]]
        group[:] = program(group, place[1:], words.view(np.float32))

    def _check_weights(self, path: Int[np.ndarray, "characters"]) -> Exception | None:
        self._finish_steps()
        return self.updater.check("".join(map(chr, path)))

    def _load_weights(self) -> Exception | None:
        self._finish_steps()
        return self.updater.load(self.groups)

    def _sleep(self, drop_weights: Int[np.ndarray, "1"]) -> None:
        self._finish_steps()
        for arrays in [model.caches for model in self._models] + self.groups * drop_weights.item():
            free(arrays)

    def _wake_up(self) -> Exception | None:
        def allocate() -> None:
            for model in self._models:
                model.allocate_cache()
                jax.block_until_ready(model.caches)

        if error := self.updater.on_all_hosts(allocate):
            for model in self._models:
                free(model.caches)
        return error

    @property
    def _models(self) -> list[LoadedModel]:
        return [self, self.draft] if self.draft else [self]

    def _finish_steps(self) -> None:
        jax.block_until_ready([self.recent, *(model.caches for model in self._models)])

    def _bitmask(self, masks: Int[np.ndarray, "n 1+words"], rows: int) -> jax.Array:
        """The batch's grammar bitmask, [rows, words]. Each of `masks` starts with its row's index.

        It is built anew from all ones in each step, so that no mask outlives its request.
        """
        words = np.full((rows, self.mask_words), ALL_ONES, np.int32)
        words[masks[:, 0]] = masks[:, 1:]
        return host_to_device(words, NamedSharding(self.layout.mesh, SHARDED))


# An executor that held its own bound methods would keep its arrays until a garbage collection.
_HANDLERS = tuple(getattr(Executor, f"_{command.name.lower()}") for command in Command)
