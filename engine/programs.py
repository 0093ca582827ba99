"""The engine's compiled programs: pure functions of arrays, with their large arguments donated.

The forward pass is bucketed by tokens and the sampler by rows. Between them the hidden states have
one fixed shape, so the buckets add up rather than multiply.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ..sampling.blocks import pad_vocab
from ..sampling.logprobs import Scores, score
from ..sampling.shapes import Array, Int
from ..sampling.state import SamplerState, count_tokens, write_slot
from ..sampling.step import Sampled, sample
from .attention.interface import Backend, Ragged
from .batch import FROM_DEVICE, fields
from .config import Limits
from .models.decoder import Decoder, Hidden
from .models.rotary import Rotation, rotation_at

Leaves = list[Array]


class Shared(NamedTuple):
    """What every layer of a step reads."""

    rotation: Rotation
    plan: Any


class Flattened:
    """A module as plain leaves, which cost far less to pass to a program than its state."""

    def __init__(self, module: nnx.Module) -> None:
        self._graph, state = nnx.split(module)
        self.leaves, self._structure = jax.tree.flatten(state)

    def rebuild(self, leaves: Leaves) -> Any:
        return nnx.merge(self._graph, self._structure.unflatten(leaves))


class Programs:
    """Weights are always arguments: closed over, they would be compiled in as constants."""

    def __init__(self, model: Decoder, backend: Backend, limits: Limits, sharding: Any) -> None:
        arch, ends, layer = model.arch, Flattened(model.ends), Flattened(model.layers[0])
        self.end_weights = ends.leaves
        self.layer_weights = [Flattened(each).leaves for each in model.layers]

        def begin(
            weights: Leaves, packed: Array, page_table: Array, last_tokens: Array
        ) -> tuple[Hidden, Shared, Array]:
            step = fields(packed, limits.slots)
            # A failed draw is negative. Its request ends, but one more step is already under way.
            drawn = jnp.maximum(last_tokens[step.token_slots], 0)
            ids = jnp.where(step.ids == FROM_DEVICE, drawn, step.ids)
            # The table stays on the device, and learns each new page from the token written there.
            columns = step.positions // limits.page_size
            page_table = page_table.at[step.token_slots, columns].set(step.write_pages)
            batch = Ragged(
                positions=step.positions,
                write_pages=step.write_pages,
                row_count=step.counts[0],
                decode_count=step.counts[1],
                query_starts=step.query_starts,
                context_lengths=step.context_lengths,
                slots=step.row_slots,
                page_table=page_table,
            )
            shared = Shared(
                rotation_at(step.positions, arch.rotary_frequencies), backend.plan(batch)
            )
            return ends.rebuild(weights).embed(ids), shared, page_table

        @jax.jit  # traced once, however many layers there are
        def one_layer(weights: Leaves, x: Hidden, cache: Array, shared: Shared) -> Any:
            return layer.rebuild(weights)(x, cache, shared.rotation, backend, shared.plan)

        def layers(
            weights: list[Leaves], x: Hidden, caches: list[Array], shared: Shared
        ) -> tuple[Hidden, list[Array]]:
            written = []
            for leaves, cache in zip(weights, caches, strict=True):
                x, cache = one_layer(leaves, x, cache, shared)
                written.append(cache)
            return x, written

        def widen(x: Hidden) -> Hidden:
            return jnp.pad(x, ((0, limits.step_tokens - x.shape[0]), (0, 0)))

        def draw(
            weights: Leaves,
            hidden: Hidden,
            pairs: Int[Array, "rows 2"],
            grammar: Int[Array, "rows words"],
            state: SamplerState,
            last_tokens: Array,
        ) -> tuple[Sampled, SamplerState, Array]:
            logits, slots = ends.rebuild(weights).logits(hidden[pairs[:, 0]]), pairs[:, 1]
            sampled, state = sample(logits, state, grammar, slots)
            return sampled, state, last_tokens.at[slots].set(sampled.tokens)

        def score_prompt(weights: Leaves, hidden: Hidden, pairs: Int[Array, "rows 2"]) -> Scores:
            return score(pad_vocab(ends.rebuild(weights).logits(hidden[pairs[:, 0]])), pairs[:, 1])

        def admit(
            packed: Array, page_table: Array, state: SamplerState
        ) -> tuple[Array, SamplerState]:
            slot, pages, row = jnp.split(packed, [1, 1 + page_table.shape[1]])
            return page_table.at[slot[0]].set(pages), write_slot(state, slot[0], row)

        def recount(packed: Array, state: SamplerState) -> SamplerState:
            return count_tokens(state, packed[0], packed[1:])

        def compiled(function: Any, *donated: str) -> Any:
            return jax.jit(function, donate_argnames=donated, out_shardings=sharding)

        self.begin = compiled(begin, "page_table")
        self.layers = compiled(layers, "caches")
        self.widen = compiled(widen)
        self.draw = compiled(draw, "state", "last_tokens")
        self.score_prompt = compiled(score_prompt)
        self.admit = compiled(admit, "page_table", "state")
        self.recount = compiled(recount, "state")
