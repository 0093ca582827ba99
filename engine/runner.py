"""Owns the arrays on the device, and dispatches programs. No call here waits for a result."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ..sampling.bitmask import ALL_ONES
from ..sampling.defaults import Resolved
from ..sampling.logprobs import Scores
from ..sampling.rows import Recipe, Vocabulary, stack_rows
from ..sampling.state import Rows, flatten_row
from ..sampling.step import Sampled
from .attention.interface import Backend
from .batch import bucket_for, pack_pairs, pack_step
from .config import Limits
from .models.decoder import Decoder, Hidden
from .programs import Programs
from .request import Generation
from .scheduler import Chunk

RECOUNT_TOKENS = 1024
# A CPU compiles each layer of a program anew, so it reuses one short program down the stack.
CPU_LAYERS_PER_PROGRAM = 6

Pairs = Sequence[tuple[int, int]]


class Runner:
    """Every NumPy array that it hands to JAX is fresh, since JAX may read it after the call."""

    def __init__(self, model: Decoder, backend: Backend, limits: Limits, device: Any) -> None:
        arch, slot_count = model.arch, limits.slots + 1
        self.limits = limits
        self.device = device
        self.mask_words = -(-arch.vocab_size // 32)
        self.programs = Programs(model, backend, limits, jax.sharding.SingleDeviceSharding(device))

        depth = CPU_LAYERS_PER_PROGRAM if device.platform == "cpu" else arch.layers
        depth = max(size for size in range(1, depth + 1) if arch.layers % size == 0)
        weights = self.programs.layer_weights
        self._weights = [weights[start : start + depth] for start in range(0, arch.layers, depth)]
        cache = backend.cache_shape(
            limits.pages + 1, arch.kv_heads, arch.head_size, model.ends.embedding.dtype
        )
        self.caches = [
            [jnp.zeros(cache.shape, cache.dtype, device=device) for _ in group]
            for group in self._weights
        ]

        # Greedy, so that padding rows never switch on a costly stage.
        vocabulary = Vocabulary(arch.vocab_size, arch.vocab_size)
        self._idle_row = Recipe(Resolved(temperature=0.0), vocabulary).row([])
        self._state, self._page_table, self._last_tokens = jax.device_put(
            (
                stack_rows([self._idle_row] * slot_count, arch.vocab_size),
                np.zeros((slot_count, limits.pages_for(limits.context)), np.int32),
                np.zeros(slot_count, np.int32),
            ),
            device,
        )
        self._no_grammar = {rows: self._bitmask({}, rows) for rows in limits.row_buckets}

    def warm_up(self) -> None:
        """Run every program at every shape, as the step will call it, on padding alone."""
        limits = self.limits
        shapes = len(limits.token_buckets) + len(limits.row_buckets) + 1
        with tqdm(total=shapes, desc="Warming up", disable=None, leave=False) as bar:
            self._write_slot(limits.spare_slot, [], self._idle_row)
            self._recount(limits.spare_slot, [])
            hidden: Any = None
            for bucket in limits.token_buckets:
                hidden = self._forward([], bucket).block_until_ready()
                bar.update()
            for bucket in limits.row_buckets:
                self._draw(hidden, [], {}, bucket).tokens.block_until_ready()
                bar.update()
            jax.block_until_ready(self.score(hidden, []))
            bar.update()

    def admit(self, generation: Generation) -> None:
        """Rebuild all of a slot from the record, so that nothing of its last holder remains."""
        request, output = generation.request, generation.output
        assert generation.slot is not None
        row = request.recipe.row(request.prompt, output, generation.choice)
        self._write_slot(generation.slot, generation.pages, row)
        if request.recipe.uses_counts:
            for start in range(0, len(output), RECOUNT_TOKENS):
                self._recount(generation.slot, output[start : start + RECOUNT_TOKENS])

    def forward(self, chunks: Sequence[Chunk]) -> Hidden:
        tokens = sum(chunk.size for chunk in chunks)
        return self._forward(chunks, bucket_for(tokens, self.limits.token_buckets))

    def draw(self, hidden: Hidden, pairs: Pairs, masks: Mapping[int, np.ndarray]) -> Sampled:
        """Draw a token for each pair of an index into `hidden` and a slot. Some rows have masks."""
        return self._draw(hidden, pairs, masks, bucket_for(len(pairs), self.limits.row_buckets))

    def score(self, hidden: Hidden, pairs: Pairs) -> Scores:
        """Score up to `score_rows` pairs of an index into `hidden` and the token after it."""
        packed = pack_pairs(pairs, self.limits.score_rows, padding=0)
        return self.programs.score_prompt(self.programs.end_weights, hidden, packed)

    def _forward(self, chunks: Sequence[Chunk], bucket: int) -> Hidden:
        programs, packed = self.programs, pack_step(chunks, self.limits, bucket)
        x, shared, self._page_table = programs.begin(
            programs.end_weights, packed, self._page_table, self._last_tokens
        )
        for index, weights in enumerate(self._weights):
            x, self.caches[index] = programs.layers(weights, x, self.caches[index], shared)
        return programs.widen(x)

    def _bitmask(self, masks: Mapping[int, np.ndarray], rows: int) -> jax.Array:
        """Built anew from all ones at every step, so no mask outlives its request."""
        words = np.full((rows, self.mask_words), ALL_ONES, np.int32)
        for row, mask in masks.items():
            words[row] = mask
        return jax.device_put(words, self.device)

    def _draw(
        self, hidden: Hidden, pairs: Pairs, masks: Mapping[int, np.ndarray], bucket: int
    ) -> Sampled:
        packed = pack_pairs(pairs, bucket, padding=self.limits.spare_slot)
        sampled, self._state, self._last_tokens = self.programs.draw(
            self.programs.end_weights,
            hidden,
            packed,
            self._bitmask(masks, bucket) if masks else self._no_grammar[bucket],
            self._state,
            self._last_tokens,
        )
        sampled.tokens.copy_to_host_async()
        return sampled

    def _write_slot(self, slot: int, pages: list[int], row: Rows) -> None:
        head = np.zeros(1 + self._page_table.shape[1], np.int32)
        head[: 1 + len(pages)] = slot, *pages
        self._page_table, self._state = self.programs.admit(
            np.concatenate([head, flatten_row(row)]), self._page_table, self._state
        )

    def _recount(self, slot: int, tokens: list[int]) -> None:
        packed = np.full(1 + RECOUNT_TOKENS, -1, np.int32)
        packed[: 1 + len(tokens)] = slot, *tokens
        self._state = self.programs.recount(packed, self._state)
