"""A toy device under the real runner. It reads the real packed batches, through the real `unpack`.

It keeps token ids in its pages, and whole prefixes as its recurrent state. Its next token is a hash
of all that a token reads there. So a page or a state that is wrong, stale, applied twice or another
salt's or adapter's changes the output.
"""

from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np

from tokenloom.engine.runner.executor import Command, empty_page_tables
from tokenloom.engine.runner.input_batch import HELD
from tokenloom.engine.runner.model_runner import ModelRunner
from tokenloom.engine.runner.programs.recent import Recent, ring_size, unpack
from tokenloom.sampling.ops.sampler import Failure, Sampled
from tokenloom.sampling.ops.verifier import REJECTED

PAGE, END, POISON = 2, 7, 8
SEEN = Counter()
jitted_unpack = jax.jit(unpack, static_argnums=3)


def visible(limits, tokens):
    """What each layer should read, as (token, its rotation)."""
    long = len(tokens) > (limits.rotary_switch or len(tokens))
    windows = [table.window for table in limits.tables] + [None] * bool(limits.state_entries)
    return [[(token, long) for token in tokens[-(window or 0) :]] for window in windows]


def next_token(read):
    if any(token == POISON for layer in read for token, _ in layer):
        return int(Failure.NON_FINITE_LOGITS)
    return hash(tuple(map(tuple, read))) % 61 % 8


class Model:
    adapters = None  # by slot; a draft model has none

    def __init__(self, limits, salts):
        self.layout, self.salts = SimpleNamespace(limits=limits), salts
        self.limits, self.cache, self.states = limits, {}, {}
        self.tables = empty_page_tables(self.layout)

    def set_pages(self, packed):
        for index, table in enumerate(self.tables):
            table[packed[0]] = packed[1 + index * table.shape[1] :][: table.shape[1]]

    def forward(self, packed, recent):
        """Returns the next token after each of the step's."""
        limits = self.limits
        unpacked = jitted_unpack(packed, self.tables, recent, limits)
        batch, self.tables = jax.tree.map(np.array, unpacked)
        starts, slots, positions = batch.query_starts, batch.token_slots, batch.positions
        SEEN["moved back"] += batch.unsure @ recent.rejected if limits.max_drafts else 0
        rows = [range(starts[row], starts[row + 1]) for row in range(batch.counts[0])]
        assert [positions[row[-1]] + 1 for row in rows] == [*batch.context_lengths[: len(rows)]]
        for i in range(starts[-1] * bool(self.adapters is not None and limits.adapter_slots)):
            assert self.adapters.get(batch.adapter_slots[i]) is self.salts[slots[i]][1]
        written = [
            (int(batch.ids[i]), bool(limits.rotary_switch and batch.long[i]), self.salts[slots[i]])
            for i in range(starts[-1])
        ]
        read = [[] for _ in written]
        for index, table in enumerate(limits.tables):  # one layer after another
            for i, page in enumerate(batch.write_pages[index][: starts[-1]]):
                self.cache[table.pool, page, positions[i] % PAGE] = index, written[i]
            for i, layers in enumerate(read):
                pages, window = self.tables[index][slots[i]], table.window or limits.max_model_len
                places = range(max(positions[i] - window + 1, 0), positions[i] + 1)
                found = [self.cache[table.pool, pages[p // PAGE], p % PAGE] for p in places]
                assert {writer for writer, _ in found} == {index}
                layers.append([each for _, each in found])
        if limits.state_entries:
            self.recur(batch, rows, written, read)
        for token, layers in zip(written, read, strict=True):
            assert {salt for layer in layers for *_, salt in layer} == {token[2]}
        return [next_token([[each[:2] for each in one] for one in layers]) for layers in read]

    def recur(self, batch, rows, written, read):
        """A kernel runs the rows in any order, so they must keep out of each other's entries."""
        sources = batch.read_entries[: len(rows)].tolist()
        targets = [entry for entry in batch.write_entries if entry]
        assert len(set(targets)) == len(targets)
        for tokens, source in zip(rows, sources, strict=True):
            own = batch.write_entries[tokens[-1]]
            assert own
            assert source not in targets or (source == own and sources.count(source) == 1)
            state = self.states[source] if source else []
            for i in tokens:
                self.states[batch.write_entries[i]] = state = [*state, written[i]]
                read[i].append(state)


class Tokens(np.ndarray):
    def copy_to_host_async(self):
        pass


class Device(Model):
    """Stands in for the executor. Its draft model is the model again, but errs at fixed places."""

    mask_words = 1

    def __init__(self, limits):
        super().__init__(limits, {})
        self.draft, self.held, self.adapters = Model(limits, self.salts), {}, {}
        slots = limits.max_num_seqs + 1
        self.recent = Recent(
            np.zeros((slots, ring_size(limits)), np.int32), np.zeros(slots, np.int32)
        )
        self.lengths, self.ring = np.zeros(slots, int), ring_size(limits)
        self.hidden = SimpleNamespace(is_ready=lambda: True)

    def run(self, command, *arrays):
        if command not in (
            Command.ADMIT,
            Command.FORWARD,
            Command.DRAFT_PAGES,
            Command.DRAFT_FORWARD,
            Command.DRAFT_LOOP,
        ):
            arrays = (
                [row for row in arrays[0].tolist() if row[1] != self.limits.padding_slot],
                *arrays[1:],
            )
        return getattr(self, f"_{command.name.lower()}")(*arrays)

    def forget(self):
        for model in self, self.draft:
            model.cache, model.states = {}, {}
        self.held, self.adapters = {}, {}

    def _admit(self, packed):
        self.set_pages(packed)
        self.lengths[packed[0]] = packed[1 + sum(table.shape[1] for table in self.tables)]

    def _forward(self, packed):
        self.next = self.forward(packed, self.recent)

    def _hold(self, pairs):
        self.held |= {slot: self.next[index] for index, slot in pairs}
        SEEN["late"] += len(pairs)

    def _sample(self, rows, masks):
        tokens, ring, after = [], self.recent.tokens, dict(masks.tolist())
        for row, (index, slot, *counts) in enumerate(rows):
            depth, later = counts[:2] if self.limits.max_drafts else (0, 0)
            length = self.lengths[slot]
            if not depth:
                draft = ring[slot, length % self.ring]
            elif tokens[-1] != draft:
                tokens.append(REJECTED)
                continue
            else:
                assert after.get(row, draft) == draft  # a toy mask is the draft before it
                draft = ring[slot, length % self.ring]
            tokens.append(self.held[slot] if index == HELD else self.next[index])
            ring[slot, length % self.ring] = max(tokens[-1], 0)
            self.lengths[slot], self.recent.rejected[slot] = length + 1, later
        return Sampled(np.array(tokens).view(Tokens), None, None, None)

    def _guess(self, rows):
        for start, slot, *ids in rows:
            for position, token in enumerate(ids, start):
                if 0 <= position - self.lengths[slot] < self.limits.max_drafts:
                    self.recent.tokens[slot, position % self.ring] = token

    def _draft_pages(self, packed):
        self.draft.set_pages(packed)

    def _draft_forward(self, packed):
        self.drafted = self.draft.forward(packed, self.recent)

    def _draft_loop(self, steps, rows, rule):
        count = 1 + self.lengths[rows[0, 0, 1]] % int(rule.view(np.float32)[0])
        for packed, (row, *_) in zip(steps[:count], rows, strict=False):
            self._draft_forward(packed)
            self._propose([row])
        SEEN["stopped early"] += 1
        return int(count)

    def _propose(self, rows):
        for index, slot, depth in rows:
            position = self.lengths[slot] + depth
            token = max(self.drafted[index], 0)
            self.recent.tokens[slot, position % self.ring] = (token + errs_at(position)) % POISON


def errs_at(position):
    return position % 7 in (2, 3)


class Runner(ModelRunner):
    def __init__(self, limits):
        super().__init__(Device(limits), lambda *_: None)

    def admit(self, sequence):
        request = sequence.request
        self.executor.salts[sequence.slot] = request.params.cache_salt, request.adapter
        super().admit(sequence)

    def write_adapter(self, slot, adapter):
        self.executor.adapters[slot] = adapter
