"""The stages of the forward pass, as one device runs them inside `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ....sampling.shapes import Array, Float, Int
from ...architecture import LayerKind
from ...architecture.state import PagedState
from ...attention.backend import AttentionMetadata
from ...attention.cache import PagedCache, RecurrentCache, RecurrentMetadata, plan_attention
from ...layers.linear.lora import with_adapter, with_slots
from ...layers.rotary import CosSin, rotary_cos_sin
from ...layers.step import StepInputs
from ...models.decoder import Hidden
from ...models.lora import factor_shards
from ..cache_layout import Plan
from ..input_batch import InputBatch
from ..layer_groups import Wiring
from ..layout import Leaves, ModelLayout
from .recent import Recent, unpack

Caches = list[tuple[Array, ...]]  # the arrays of some of the cache's buffers


class ForwardContext(NamedTuple):
    """What `prepare_inputs` computes once in a step, for every layer to read."""

    step: StepInputs  # but for its `cos_sin`
    cos_sin: list[CosSin | None]  # one for each distinct rotary setting of the model
    adapter_slots: Int[Array, "tokens"] | None


class ForwardPass:
    def __init__(self, layout: ModelLayout) -> None:
        self._layout, self._arch, self._limits = layout, layout.arch, layout.limits
        self._rotaries = list(dict.fromkeys(kind.mixer.rotary for kind in layout.arch.layers))
        # The inner jit makes JAX trace each kind of layer once, not once for each layer.
        self._layer = jax.jit(self.one_layer, static_argnums=0)

    def prepare_inputs(
        self, weights: Leaves, packed: Array, page_tables: list[Array], recent: Recent
    ) -> tuple[Hidden, ForwardContext, list[Any], list[Array]]:
        """Unpack the step's batch, embed its tokens, and make the plans of its mixers."""
        batch, page_tables = unpack(packed, page_tables, recent, self._limits)
        long = batch.long if self._limits.rotary_switch and self._arch.rotary_switch else None
        cos_sin = [each and rotary_cos_sin(batch.positions, each, long) for each in self._rotaries]
        adapter_slots = batch.adapter_slots if self._limits.adapter_slots else None
        ends = with_slots(self._layout.embed_and_head(weights), adapter_slots)
        x = ends.embed(batch.ids, batch.positions)
        step = StepInputs(batch.query_starts[-1], batch.positions, None)
        if self._arch.per_layer_input_size:
            step = step._replace(ids=batch.ids, embeddings=x)
        plans = [self._plan(plan, batch, page_tables) for plan in self._layout.cache.plans]
        return x, ForwardContext(step, cos_sin, adapter_slots), plans, page_tables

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
        layer = with_slots(self._module(kind, weights), context.adapter_slots)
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

    def finish(
        self, ends: Leaves, head: Leaves, x: Hidden, tapped: list[Hidden], num_valid: Array
    ) -> tuple[Hidden, Hidden | None]:
        """Returns the hidden states, and the features that a head drafts from.

        Both are padded to the largest bucket, so that later programs ignore the step's own.
        """
        layout, padding = self._layout, ((0, self._limits.token_buckets[-1] - len(x)), (0, 0))
        if layout.head is None:
            return jnp.pad(x, padding), None
        features = layout.head.module(head).features(tapped, layout.embed_and_head(ends), num_valid)
        return jnp.pad(x, padding), jnp.pad(features, padding)

    def run_head(
        self,
        ends: Leaves,
        head: Leaves,
        packed: Array,
        page_tables: list[Array],
        recent: Recent,
        features: Hidden,
        follows: Int[Array, "1"],
        rejected: Int[Array, "slots"],
        kept: Float[Array, "slots hidden"],
        arrays: tuple[Array, ...],
    ) -> tuple[Array, list[Array], tuple[Array, ...]]:
        """Run a head over a batch, and keep for each row the output from which it drafts next.

        If it `follows` the model's step, it takes that step's `features`, and keeps the output at
        the last token that was not `rejected`. Otherwise it goes on from what it kept.
        """
        layout = self._layout
        assert layout.head is not None
        batch, page_tables = unpack(packed, page_tables, recent, self._limits, ids_ahead=1)
        plan = layout.cache.plans[layout.cache.places[-1].plan]
        assert plan.state is not None
        cache = PagedCache(layout.backend, plan.state, self._plan(plan, batch, page_tables), arrays)
        rotary = layout.head.arch.layers[0].mixer.rotary
        cos_sin = rotary and rotary_cos_sin(batch.positions, rotary)
        step = StepInputs(batch.query_starts[-1], batch.positions, cos_sin)
        x = jnp.where(follows, features[: len(batch.ids)], kept[batch.token_slots])
        x, cache = layout.head.module(head)(x, batch.ids, layout.embed_and_head(ends), cache, step)
        last = batch.query_starts[1:] - 1 - follows * rejected[batch.row_slots]
        return kept.at[batch.row_slots].set(x[last]), page_tables, tuple(cache.arrays)

    def adapter_writer(self, kind: LayerKind | None) -> Callable[..., Leaves]:
        """The function that writes an adapter's factors into a slot of a weight group."""

        def write(weights: Leaves, slot: Int[Array, "1"], flat: Float[Array, "size"]) -> Leaves:
            factors = factor_shards(flat, self._arch, kind, self._layout.numerics.lora)
            return jax.tree.leaves(with_adapter(self._module(kind, weights), slot[0], factors))

        return write

    def _module(self, kind: LayerKind | None, weights: Leaves) -> Any:
        if kind is None:
            return self._layout.embed_and_head(weights)
        return self._layout.shapes.layers[self._arch.layers.index(kind)].structure.unflatten(
            weights
        )

    def _plan(self, plan: Plan, batch: InputBatch, page_tables: list[Array]) -> Any:
        row_count, decode_count = batch.counts[0], batch.counts[1]
        draft_count = batch.counts[2] if self._limits.max_drafts else None
        if plan.state is None or plan.table is None:
            if self._layout.numerics.batch_invariant:  # a chunk's products would sum otherwise
                draft_count = row_count - decode_count
            return RecurrentMetadata(
                *(row_count, decode_count, batch.query_starts),
                *(batch.read_entries, batch.write_entries),
                draft_count=draft_count,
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
            draft_count=draft_count,
        )
        layout = self._layout
        return plan_attention(layout.backend, metadata, plan.state, layout.numerics.dtype)
