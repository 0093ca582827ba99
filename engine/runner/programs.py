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
from ..kernels.cpu.sampler import SAMPLER_KERNELS
from ..layers.rotary import CosSin, rotary_cos_sin
from ..models.decoder import EmbedAndHead, Hidden
from .input_batch import FROM_DEVICE, fields
from .layout import ModelLayout

Leaves = list[Array]  # a module's weights, flattened
Caches = list[Array]  # the KV caches of a group of layers, one for each layer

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
_PAGE_TABLE = _Arg(REPLICATED, donated=True)
_SAMPLER_STATE = _Arg(REPLICATED, donated=True)


class ForwardContext(NamedTuple):
    """What `prepare_inputs` computes once in a step, for every layer to read."""

    num_valid: Int[Array, ""]  # how many tokens are not padding
    cos_sin: list[CosSin | None]  # one for each distinct rotary setting of the model
    attention_plan: Any


class Programs:
    """The jitted functions of one model. Weights are arguments, or XLA would compile them in."""

    def __init__(self, layout: ModelLayout) -> None:
        model, kinds = _PerDevice(layout), layout.arch.layers
        jit = functools.partial(_jit_on_mesh, layout.mesh)

        self.sample = jit(
            model.sample, [_WEIGHTS, _INPUT, _INPUT, _GRAMMAR_MASK, _SAMPLER_STATE, _INPUT]
        )
        self.score_prompt = jit(model.score_prompt, [_WEIGHTS, _INPUT, _INPUT])
        self.admit = jit(model.admit, [_INPUT, _PAGE_TABLE, _SAMPLER_STATE])
        self.recount = jit(model.recount, [_INPUT, _SAMPLER_STATE])

        # Calls to the native CPU kernels compile in no time, and each dispatch takes a core from
        # them. So there the forward pass is one fused program, and elsewhere it runs in stages.
        self._is_fused = layout.numerics.native
        self.layer_groups = [range(len(kinds))] if self._is_fused else group_layers(kinds)
        self._fused_forward = jit(
            model.forward,
            [_WEIGHTS, _WEIGHTS, _INPUT, _PAGE_TABLE, _INPUT, _KV_CACHES],
            outputs=(REPLICATED, REPLICATED, SHARDED),
        )
        self._prepare_inputs = jit(model.prepare_inputs, [_WEIGHTS, _INPUT, _PAGE_TABLE, _INPUT])
        self._pad_hidden = jit(model.pad_hidden, [_INPUT])

        @functools.cache  # groups with the same kinds of layer share one program
        def jit_layers(kinds: tuple[LayerKind, ...]) -> Any:
            args = [_WEIGHTS, _INPUT, _KV_CACHES, _INPUT]
            return jit(model.layers_of(kinds), args, outputs=(REPLICATED, SHARDED))

        self._layers = [jit_layers(tuple(kinds[i] for i in group)) for group in self.layer_groups]

    def forward(
        self,
        call: Callable[..., Any],
        embed_and_head: Leaves,
        layer_weights: list[list[Leaves]],
        packed: Any,
        page_table: Array,
        last_tokens: Array,
        caches: list[Caches],
    ) -> tuple[Hidden, Array, list[Caches]]:
        """Run the forward pass. Returns the padded hidden states, the page table and the caches.

        Each program goes through `call(program, *args)`: the executor runs it, and the tracer only
        traces it. `layer_weights` and `caches` have one entry for each of `layer_groups`.
        """
        step = packed, page_table, last_tokens
        if self._is_fused:
            hidden, page_table, written = call(
                self._fused_forward, embed_and_head, layer_weights[0], *step, caches[0]
            )
            return hidden, page_table, [written]
        x, context, page_table = call(self._prepare_inputs, embed_and_head, *step)
        updated = []
        for program, weights, group_caches in zip(self._layers, layer_weights, caches, strict=True):
            x, written = call(program, weights, x, group_caches, context)
            updated.append(written)
        return call(self._pad_hidden, x), page_table, updated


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


def group_layers(kinds: Sequence[LayerKind]) -> list[range]:
    """Split the layers into consecutive groups, each of which runs as one program.

    Groups with the same kinds of layer share a program. Compile time grows with the layers in
    distinct programs, and dispatch time with the number of groups, so their sum is minimised.
    """

    def cost(groups: list[range]) -> int:
        return sum(map(len, {tuple(kinds[i] for i in group) for group in groups})) + len(groups)

    layers = range(len(kinds))
    options = ([layers[i : i + size] for i in layers[::size]] for size in range(1, len(kinds) + 1))
    return min(options, key=cost)


class _PerDevice:
    """The bodies of the programs, as one device runs them inside `shard_map`."""

    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._arch, self._limits = layout, layout.arch, layout.limits
        self._rotaries = list(dict.fromkeys(kind.rotary for kind in layout.arch.layers))
        self._sampler_kernels = SAMPLER_KERNELS if layout.numerics.native else XLA_KERNELS
        # The inner jit makes JAX trace each kind of layer once, not once for each layer.
        self._layer = jax.jit(self.one_layer, static_argnums=0)

    def prepare_inputs(
        self, weights: Leaves, packed: Array, page_table: Array, last_tokens: Array
    ) -> tuple[Hidden, ForwardContext, Array]:
        """Unpack the step's batch, embed its tokens, and plan its attention."""
        layout, arch = self._layout, self._arch
        step = fields(packed, self._limits.max_num_seqs)
        # A failed sample is a negative id. Its request ends, but the next step is already launched.
        sampled = jnp.maximum(last_tokens[step.token_slots], 0)
        ids = jnp.where(step.ids == FROM_DEVICE, sampled, step.ids)
        # The page table stays on the device. A new page is entered when a token is written to it.
        columns = step.positions // self._limits.page_size
        page_table = page_table.at[step.token_slots, columns].set(step.write_pages)
        metadata = AttentionMetadata(
            positions=step.positions,
            write_pages=step.write_pages,
            row_count=step.counts[0],
            decode_count=step.counts[1],
            query_starts=step.query_starts,
            context_lengths=step.context_lengths,
            slots=step.row_slots,
            page_table=page_table,
        )
        cos_sin = [rotary and rotary_cos_sin(step.positions, rotary) for rotary in self._rotaries]
        x = self._embed_and_head(weights).embed(ids, step.positions)
        heads = Heads(
            *heads_per_device(arch, layout.mesh.size), arch.head_size, layout.numerics.dtype
        )
        windows = list(dict.fromkeys(kind.window for kind in arch.layers))
        plan = layout.backend.plan(metadata, heads, windows)
        return x, ForwardContext(step.query_starts[-1], cos_sin, plan), page_table

    def one_layer(
        self, kind: LayerKind, weights: Leaves, x: Hidden, cache: Array, context: ForwardContext
    ) -> tuple[Hidden, Array]:
        layout = self._layout
        layer = layout.shapes.layers[self._arch.layers.index(kind)].structure.unflatten(weights)
        cos_sin = context.cos_sin[self._rotaries.index(kind.rotary)]
        return layer(x, context.num_valid, cache, cos_sin, layout.backend, context.attention_plan)

    def layers_of(self, kinds: Sequence[LayerKind]) -> Callable[..., tuple[Hidden, Caches]]:
        """The function that runs a group of consecutive layers of these kinds."""

        def layers(
            weights: list[Leaves], x: Hidden, caches: Caches, context: ForwardContext
        ) -> tuple[Hidden, Caches]:
            written = []
            for kind, leaves, cache in zip(kinds, weights, caches, strict=True):
                x, cache = self._layer(kind, leaves, x, cache, context)
                written.append(cache)
            return x, written

        return layers

    def pad_hidden(self, x: Hidden) -> Hidden:
        """Pad to [max_num_batched_tokens, hidden], so the sampler's shape ignores the bucket."""
        return jnp.pad(x, ((0, self._limits.max_num_batched_tokens - x.shape[0]), (0, 0)))

    def forward(
        self,
        embed_and_head: Leaves,
        layer_weights: list[Leaves],
        packed: Array,
        page_table: Array,
        last_tokens: Array,
        caches: Caches,
    ) -> tuple[Hidden, Array, Caches]:
        """The whole forward pass, fused into one program."""
        x, context, page_table = self.prepare_inputs(
            embed_and_head, packed, page_table, last_tokens
        )
        x, caches = self.layers_of(self._arch.layers)(layer_weights, x, caches, context)
        return self.pad_hidden(x), page_table, caches

    def sample(
        self,
        weights: Leaves,
        hidden: Hidden,
        pairs: Int[Array, "rows 2"],
        grammar: Int[Array, "own_rows words"],
        state: SamplerState,
        last_tokens: Array,
    ) -> tuple[Sampled, SamplerState, Array]:
        """Sample a token for each pair of an index into `hidden` and a slot."""
        slots = pairs[:, 1]
        num_valid = (slots != self._limits.padding_slot).sum(dtype=jnp.int32)
        logits = self._embed_and_head(weights).logits(hidden[pairs[:, 0]], num_valid)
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

    def admit(
        self, packed: Array, page_table: Array, state: SamplerState
    ) -> tuple[Array, SamplerState]:
        """Give a slot to a sequence. `packed` is the slot, its pages, then its sampler row."""
        slot, pages, row = jnp.split(packed, [1, 1 + page_table.shape[1]])
        return page_table.at[slot[0]].set(pages), write_slot(state, slot[0], row)

    def recount(self, packed: Array, state: SamplerState) -> SamplerState:
        """Add earlier output to a slot's penalty counts. `packed` is the slot, then the tokens."""
        return count_tokens(state, packed[0], packed[1:])

    def _embed_and_head(self, weights: Leaves) -> EmbedAndHead:
        return self._layout.shapes.embed_and_head.structure.unflatten(weights)
