"""The engine's compiled programs: pure functions of arrays, with their large arguments donated.

The forward pass is bucketed by tokens and the sampler by rows. Between them the hidden states have
one fixed shape, so the buckets add up rather than multiply.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from ...sampling.ops.blocks import pad_vocab
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import XLA_KERNELS, Sampled, advance, choose
from ...sampling.ops.state import SamplerState, count_tokens, write_slot
from ...sampling.shapes import Array, Int
from ..architecture import LayerKind
from ..attention.backend import AttentionMetadata, Heads
from ..distributed.sharding import (
    REPLICATED,
    SHARDED,
    all_gather_rows,
    heads_per_device,
    shard_rows,
)
from ..kernels.cpu.ops import SAMPLER_KERNELS
from ..layers.rotary import CosSin, rotary_cos_sin
from ..models.decoder import EmbedAndHead, Hidden
from .input_batch import FROM_DEVICE, fields
from .layout import ModelLayout

Leaves = list[Array]

_IN_PIECES = ("weights", "caches", "grammar")  # every other argument is whole on every device
_DONATED = ("caches", "page_table", "state")
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # where the processor has them
}


class Shared(NamedTuple):
    """What every layer of a step reads."""

    live: Int[Array, ""]  # how many tokens are not padding
    rotations: list[CosSin | None]
    plan: Any


def group_layers(kinds: Sequence[LayerKind]) -> list[range]:
    """Runs of layers that are one program each. Runs that are alike share theirs.

    Compile time grows with the layers in distinct programs, and dispatch with the number of runs.
    """

    def cost(groups: list[range]) -> int:
        return sum(map(len, {tuple(kinds[i] for i in group) for group in groups})) + len(groups)

    layers = range(len(kinds))
    options = ([layers[i : i + size] for i in layers[::size]] for size in range(1, len(kinds) + 1))
    return min(options, key=cost)


class Programs:
    """Each runs once on every device. Weights are arguments, or they would be compiled in."""

    def __init__(self, layout: ModelLayout) -> None:
        self._mesh = layout.mesh
        arch, backend, limits = layout.arch, layout.backend, layout.limits
        ends: Callable[[Leaves], EmbedAndHead] = layout.shapes.ends.structure.unflatten
        rotaries = list(dict.fromkeys(kind.rotary for kind in arch.layers))
        windows = list(dict.fromkeys(kind.window for kind in arch.layers))
        heads = Heads(
            *heads_per_device(arch, self._mesh.size), arch.head_size, layout.numerics.dtype
        )

        kernels = SAMPLER_KERNELS if layout.numerics.native else XLA_KERNELS

        def prepare_inputs(
            weights: Leaves, packed: Array, page_table: Array, last_tokens: Array
        ) -> tuple[Hidden, Shared, Array]:
            step = fields(packed, limits.max_num_seqs)
            # A failed draw is negative. Its request ends, but one more step is already under way.
            drawn = jnp.maximum(last_tokens[step.token_slots], 0)
            ids = jnp.where(step.ids == FROM_DEVICE, drawn, step.ids)
            # The table stays on the device, and learns each new page from the token written there.
            columns = step.positions // limits.page_size
            page_table = page_table.at[step.token_slots, columns].set(step.write_pages)
            batch = AttentionMetadata(
                positions=step.positions,
                write_pages=step.write_pages,
                row_count=step.counts[0],
                decode_count=step.counts[1],
                query_starts=step.query_starts,
                context_lengths=step.context_lengths,
                slots=step.row_slots,
                page_table=page_table,
            )
            rotations = [rotary and rotary_cos_sin(step.positions, rotary) for rotary in rotaries]
            x = ends(weights).embed(ids, step.positions)
            plan = backend.plan(batch, heads, windows)
            return x, Shared(step.query_starts[-1], rotations, plan), page_table

        @functools.partial(jax.jit, static_argnums=0)  # traced once for each kind of layer
        def one_layer(
            kind: LayerKind, weights: Leaves, x: Hidden, cache: Array, shared: Shared
        ) -> Any:
            layer = layout.shapes.layers[arch.layers.index(kind)].structure.unflatten(weights)
            rotation = shared.rotations[rotaries.index(kind.rotary)]
            return layer(x, shared.live, cache, rotation, backend, shared.plan)

        def run_layers(
            kinds: Sequence[LayerKind],
            weights: list[Leaves],
            x: Hidden,
            caches: list[Array],
            shared: Shared,
        ) -> tuple[Hidden, list[Array]]:
            written = []
            for kind, leaves, cache in zip(kinds, weights, caches, strict=True):
                x, cache = one_layer(kind, leaves, x, cache, shared)
                written.append(cache)
            return x, written

        @functools.cache
        def layers_of(kinds: tuple[LayerKind, ...]) -> Any:
            def layers(
                weights: list[Leaves], x: Hidden, caches: list[Array], shared: Shared
            ) -> tuple[Hidden, list[Array]]:
                return run_layers(kinds, weights, x, caches, shared)

            return self._compiled(layers, outputs=(REPLICATED, SHARDED))

        def pad_hidden(x: Hidden) -> Hidden:
            return jnp.pad(x, ((0, limits.max_num_batched_tokens - x.shape[0]), (0, 0)))

        def forward(
            weights: tuple[Leaves, list[Leaves]],
            packed: Array,
            page_table: Array,
            last_tokens: Array,
            caches: list[Array],
        ) -> tuple[Hidden, Array, list[Array]]:
            x, shared, page_table = prepare_inputs(weights[0], packed, page_table, last_tokens)
            x, caches = run_layers(arch.layers, weights[1], x, caches, shared)
            return pad_hidden(x), page_table, caches

        def draw(
            weights: Leaves,
            hidden: Hidden,
            pairs: Int[Array, "rows 2"],
            grammar: Int[Array, "own_rows words"],
            state: SamplerState,
            last_tokens: Array,
        ) -> tuple[Sampled, SamplerState, Array]:
            slots = pairs[:, 1]
            live = (slots != limits.padding_slot).sum(dtype=jnp.int32)
            logits = ends(weights).logits(hidden[pairs[:, 0]], live)
            chosen = choose(logits, state, grammar, shard_rows(slots), kernels)
            sampled = jax.tree.map(all_gather_rows, chosen)
            tokens = sampled.tokens
            return sampled, advance(state, slots, tokens), last_tokens.at[slots].set(tokens)

        def score_prompt(
            weights: Leaves, hidden: Hidden, pairs: Int[Array, "rows 2"]
        ) -> TokenLogprobs:
            logits = pad_vocab(ends(weights).logits(hidden[pairs[:, 0]], jnp.int32(len(pairs))))
            return jax.tree.map(all_gather_rows, kernels.score(logits, shard_rows(pairs[:, 1])))

        def admit(
            packed: Array, page_table: Array, state: SamplerState
        ) -> tuple[Array, SamplerState]:
            slot, pages, row = jnp.split(packed, [1, 1 + page_table.shape[1]])
            return page_table.at[slot[0]].set(pages), write_slot(state, slot[0], row)

        def recount(packed: Array, state: SamplerState) -> SamplerState:
            return count_tokens(state, packed[0], packed[1:])

        # Calls to the CPU kernels compile in no time, and there each dispatch takes a core from
        # them. So `forward` is one program, in place of the three that it calls.
        native = layout.numerics.native
        self.forward = (
            self._compiled(forward, outputs=(REPLICATED, REPLICATED, SHARDED)) if native else None
        )
        self.groups = [range(len(arch.layers))] if native else group_layers(arch.layers)
        self.layers = [layers_of(tuple(arch.layers[i] for i in group)) for group in self.groups]
        self.prepare_inputs = self._compiled(prepare_inputs)
        self.pad_hidden = self._compiled(pad_hidden)
        self.draw = self._compiled(draw)
        self.score_prompt = self._compiled(score_prompt)
        self.admit = self._compiled(admit)
        self.recount = self._compiled(recount)

    def _compiled(self, function: Callable[..., Any], outputs: Any = REPLICATED) -> Any:
        names = list(inspect.signature(function).parameters)
        inputs = tuple(SHARDED if name in _IN_PIECES else REPLICATED for name in names)
        on_each_device = jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
        pinned = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), (inputs, outputs))
        return jax.jit(
            on_each_device,
            in_shardings=pinned[0],
            out_shardings=pinned[1],
            compiler_options=_COMPILER_OPTIONS.get(self._mesh.devices[0].platform),
            donate_argnums=[index for index, name in enumerate(names) if name in _DONATED],
        )
