"""The engine's compiled programs: pure functions of arrays, with their large arguments donated.

The forward pass is bucketed by token count and the sampler by row count. Between them the hidden
states have one fixed shape, so the number of programs is the sum of the buckets, not their product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...sampling.ops.blocks import pad_vocab
from ...sampling.ops.logprobs import TokenLogprobs
from ...sampling.ops.sampler import XLA_KERNELS, Sampled, advance, choose
from ...sampling.ops.state import SamplerState, count_tokens, write_slot
from ...sampling.shapes import Array, Float, Int
from ..architecture import LayerKind
from ..architecture.state import PagedState
from ..attention.backend import AttentionMetadata
from ..attention.cache import PagedCache, RecurrentCache, RecurrentMetadata, plan_attention
from ..distributed.sharding import REPLICATED, SHARDED, all_gather_rows, shard_rows
from ..kernels.cpu.sampler import SAMPLER_KERNELS
from ..layers.rotary import CosSin, rotary_cos_sin
from ..layers.step import StepInputs
from ..models.decoder import EmbedAndHead, Hidden
from .cache_layout import Plan
from .input_batch import FROM_DEVICE, HELD, InputBatch, fields
from .layer_groups import LayerGroup, Wiring, group_layers, one_group
from .layout import ModelLayout

Leaves = list[Array]  # a module's weights, flattened
Caches = list[tuple[Array, ...]]  # the arrays of some of the cache's buffers

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},  # AVX-512, where the processor has it
}


class _Arg(NamedTuple):
    """How a program takes one argument. A donated one is updated in place, and must be returned."""

    sharding: PartitionSpec
    donated: bool = False


_INPUT = _Arg(REPLICATED)
_WEIGHTS = _Arg(SHARDED)
_GRAMMAR_MASK = _Arg(SHARDED)
_KV_CACHES = _Arg(SHARDED, donated=True)
_PAGE_TABLES = _Arg(REPLICATED, donated=True)
_SAMPLER_STATE = _Arg(REPLICATED, donated=True)
_HELD_ROWS = _Arg(REPLICATED, donated=True)


class ForwardContext(NamedTuple):
    """What `prepare_inputs` computes once in a step, for every layer to read."""

    step: StepInputs  # but for its `cos_sin`
    cos_sin: list[CosSin | None]  # one for each distinct rotary setting of the model


class Programs:
    """The jitted functions of one model. Weights are arguments, or XLA would compile them in."""

    def __init__(self, layout: ModelLayout) -> None:
        model, kinds = _PerDevice(layout), layout.arch.layers
        jit = functools.partial(_jit_on_mesh, layout.mesh)

        self.sample = jit(
            model.sample, [_WEIGHTS, _INPUT, _INPUT, _INPUT, _GRAMMAR_MASK, _SAMPLER_STATE, _INPUT]
        )
        self.score_prompt = jit(model.score_prompt, [_WEIGHTS, _INPUT, _INPUT])
        self.admit = jit(model.admit, [_INPUT, _PAGE_TABLES, _SAMPLER_STATE])
        self.recount = jit(model.recount, [_INPUT, _SAMPLER_STATE])
        self.hold = jit(model.hold, [_INPUT, _INPUT, _HELD_ROWS])

        # Calls to the native CPU kernels compile in no time, and each dispatch takes a core from
        # them. So there the forward pass is one fused program, and elsewhere it runs in stages.
        self._is_fused = layout.numerics.native
        cut = one_group if self._is_fused else group_layers
        self.layer_groups: list[LayerGroup] = cut(kinds, layout.cache)
        self._fused_forward = jit(
            model.forward_of(self.layer_groups[0]),
            [_WEIGHTS, _WEIGHTS, _INPUT, _PAGE_TABLES, _INPUT, _KV_CACHES],
            outputs=(REPLICATED, REPLICATED, SHARDED),
        )
        self._prepare_inputs = jit(model.prepare_inputs, [_WEIGHTS, _INPUT, _PAGE_TABLES, _INPUT])
        self._pad_hidden = jit(model.pad_hidden, [_INPUT])

        @functools.cache  # groups that are wired alike share one program
        def jit_layers(wiring: Wiring) -> Any:
            args = [_WEIGHTS, _INPUT, _KV_CACHES, _INPUT, _INPUT]
            return jit(model.layers_of(wiring), args, outputs=(REPLICATED, SHARDED))

        self._layers = [jit_layers(group.wiring) for group in self.layer_groups]

    def forward(
        self,
        call: Callable[..., Any],
        embed_and_head: Leaves,
        layer_weights: list[list[Leaves]],
        packed: Any,
        page_tables: list[Array],
        last_tokens: Array,
        caches: Caches,
    ) -> tuple[Hidden, list[Array], Caches]:
        """Run the forward pass. Returns the padded hidden states, the page tables and the caches.

        Each program goes through `call(program, *args)`: the executor runs it, and the tracer only
        traces it. `layer_weights` has one entry for each of `layer_groups`.
        """
        step = packed, page_tables, last_tokens
        if self._is_fused:
            return call(self._fused_forward, embed_and_head, layer_weights[0], *step, caches)
        x, context, plans, page_tables = call(self._prepare_inputs, embed_and_head, *step)
        for group, program, weights in zip(
            self.layer_groups, self._layers, layer_weights, strict=True
        ):
            own_caches, own_plans = group.select(caches, plans)
            x, written = call(program, weights, x, own_caches, context, own_plans)
            caches = group.put_back(caches, written)
        return call(self._pad_hidden, x), page_tables, caches


def _jit_on_mesh(
    mesh: Mesh, function: Callable[..., Any], args: Sequence[_Arg], outputs: Any = REPLICATED
) -> Any:
    """Jit `function` to run once on each device. `args` describes its arguments, by position."""
    inputs = tuple(arg.sharding for arg in args)
    on_each_device = jax.shard_map(
        function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
    )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (inputs, outputs))
    return jax.jit(
        on_each_device,
        in_shardings=shardings[0],
        out_shardings=shardings[1],
        compiler_options=_COMPILER_OPTIONS.get(mesh.devices[0].platform),
        donate_argnums=[index for index, arg in enumerate(args) if arg.donated],
    )


class _PerDevice:
    """The bodies of the programs, as one device runs them inside `shard_map`."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._arch, self._limits = layout, layout.arch, layout.limits
        self._rotaries = list(dict.fromkeys(kind.mixer.rotary for kind in layout.arch.layers))
        self._sampler_kernels = SAMPLER_KERNELS if layout.numerics.native else XLA_KERNELS
        # The inner jit makes JAX trace each kind of layer once, not once for each layer.
        self._layer = jax.jit(self.one_layer, static_argnums=0)

    def prepare_inputs(
        self, weights: Leaves, packed: Array, page_tables: list[Array], last_tokens: Array
    ) -> tuple[Hidden, ForwardContext, list[Any], list[Array]]:
        """Unpack the step's batch, embed its tokens, and make the plans of its mixers."""
        batch = fields(packed, self._limits)
        # A failed sample is a negative id. Its request ends, but the next step is already launched.
        sampled = jnp.maximum(last_tokens[batch.token_slots], 0)
        ids = jnp.where(batch.ids == FROM_DEVICE, sampled, batch.ids)
        # The page tables stay on the device. A new page is entered when a token is written to it.
        columns = batch.positions // self._limits.page_size
        page_tables = [
            table.at[batch.token_slots, columns].set(batch.write_pages[index])
            for index, table in enumerate(page_tables)
        ]
        long = batch.long if self._limits.rotary_switch else None
        cos_sin = [each and rotary_cos_sin(batch.positions, each, long) for each in self._rotaries]
        x = self._embed_and_head(weights).embed(ids, batch.positions)
        step = StepInputs(batch.query_starts[-1], batch.positions, None)
        if self._arch.per_layer_input_size:
            step = step._replace(ids=ids, embeddings=x)
        plans = [self._plan(plan, batch, page_tables) for plan in self._layout.cache.plans]
        return x, ForwardContext(step, cos_sin), plans, page_tables

    def _plan(self, plan: Plan, batch: InputBatch, page_tables: list[Array]) -> Any:
        row_count, decode_count = batch.counts[0], batch.counts[1]
        if plan.state is None or plan.table is None:
            return RecurrentMetadata(
                row_count, decode_count, batch.query_starts, batch.read_entries, batch.write_entries
            )
        metadata = AttentionMetadata(
            positions=batch.positions,
            write_pages=batch.write_pages[plan.table],
            row_count=row_count,
            decode_count=decode_count,
            query_starts=batch.query_starts,
            context_lengths=batch.context_lengths,
            slots=batch.row_slots,
            page_table=page_tables[plan.table],
        )
        layout = self._layout
        return plan_attention(layout.backend, metadata, plan.state, layout.numerics.dtype)

    def one_layer(
        self,
        kind: LayerKind,
        weights: Leaves,
        x: Hidden,
        arrays: tuple[Array, ...],
        context: ForwardContext,
        plan: Any,
    ) -> tuple[Hidden, tuple[Array, ...]]:
        layout = self._layout
        layer = layout.shapes.layers[self._arch.layers.index(kind)].structure.unflatten(weights)
        if isinstance(state := kind.mixer.state(layout.mesh.size), PagedState):
            cache = PagedCache(layout.backend, state, plan, arrays)
        else:
            cache = RecurrentCache(plan, arrays)
        cos_sin = context.cos_sin[self._rotaries.index(kind.mixer.rotary)]
        x, cache = layer(x, cache, context.step._replace(cos_sin=cos_sin))
        return x, tuple(cache.arrays)

    def layers_of(self, wiring: Wiring) -> Callable[..., tuple[Hidden, Caches]]:
        """The function that runs a group of consecutive layers."""

        def layers(
            weights: list[Leaves], x: Hidden, caches: Caches, context: ForwardContext, plans: Any
        ) -> tuple[Hidden, Caches]:
            caches = list(caches)
            for (kind, buffer, plan), leaves in zip(wiring, weights, strict=True):
                x, caches[buffer] = self._layer(
                    kind, leaves, x, caches[buffer], context, plans[plan]
                )
            return x, caches

        return layers

    def pad_hidden(self, x: Hidden) -> Hidden:
        """Pad to [max_num_batched_tokens, hidden], so the sampler's shape ignores the bucket."""
        return jnp.pad(x, ((0, self._limits.max_num_batched_tokens - x.shape[0]), (0, 0)))

    def forward_of(self, group: LayerGroup) -> Callable[..., tuple[Hidden, list[Array], Caches]]:
        """The whole forward pass, fused into one program. `group` has all the layers."""

        def forward(
            embed_and_head: Leaves,
            layer_weights: list[Leaves],
            packed: Array,
            page_tables: list[Array],
            last_tokens: Array,
            caches: Caches,
        ) -> tuple[Hidden, list[Array], Caches]:
            x, context, plans, page_tables = self.prepare_inputs(
                embed_and_head, packed, page_tables, last_tokens
            )
            own, plans = group.select(caches, plans)
            x, written = self.layers_of(group.wiring)(layer_weights, x, own, context, plans)
            return self.pad_hidden(x), page_tables, group.put_back(caches, written)

        return forward

    def sample(
        self,
        weights: Leaves,
        hidden: Hidden,
        held: Float[Array, "slots hidden"],
        pairs: Int[Array, "rows 2"],
        grammar: Int[Array, "own_rows words"],
        state: SamplerState,
        last_tokens: Array,
    ) -> tuple[Sampled, SamplerState, Array]:
        """Sample a token for each pair of an index into `hidden`, or `HELD`, and a slot."""
        slots = pairs[:, 1]
        num_valid = (slots != self._limits.padding_slot).sum(dtype=jnp.int32)
        rows = jnp.where(pairs[:, :1] == HELD, held[slots], hidden[pairs[:, 0]])
        logits = self._embed_and_head(weights).logits(rows, num_valid)
        chosen = choose(logits, state, grammar, shard_rows(slots), self._sampler_kernels)
        sampled = jax.tree.map(all_gather_rows, chosen)
        tokens = sampled.tokens
        return sampled, advance(state, slots, tokens), last_tokens.at[slots].set(tokens)

    def score_prompt(
        self, weights: Leaves, hidden: Hidden, pairs: Int[Array, "rows 2"]
    ) -> TokenLogprobs:
        """Prompt logprobs, for each pair of an index into `hidden` and the token that follows."""
        logits = self._embed_and_head(weights).logits(hidden[pairs[:, 0]], jnp.int32(len(pairs)))
        scores = self._sampler_kernels.score(pad_vocab(logits), shard_rows(pairs[:, 1]))
        return jax.tree.map(all_gather_rows, scores)

    def hold(self, hidden: Hidden, pairs: Int[Array, "rows 2"], held: Array) -> Array:
        """Keep a row of `hidden` in a slot, for each pair of its index and that slot."""
        return held.at[pairs[:, 1]].set(hidden[pairs[:, 0]])

    def admit(
        self, packed: Array, page_tables: list[Array], state: SamplerState
    ) -> tuple[list[Array], SamplerState]:
        """Give a slot to a sequence. `packed` is the slot, each table's pages, its sampler row."""
        width = self._limits.pages_for(self._limits.max_model_len)
        slot, *pages, row = jnp.split(packed, [*range(1, 2 + len(page_tables) * width, width)])
        tables = [table.at[slot[0]].set(own) for table, own in zip(page_tables, pages, strict=True)]
        return tables, write_slot(state, slot[0], row)

    def recount(self, packed: Array, state: SamplerState) -> SamplerState:
        """Add earlier output to a slot's penalty counts. `packed` is the slot, then the tokens."""
        return count_tokens(state, packed[0], packed[1:])

    def _embed_and_head(self, weights: Leaves) -> EmbedAndHead:
        return self._layout.shapes.embed_and_head.structure.unflatten(weights)
