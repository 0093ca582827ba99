"""The engine's compiled programs: pure functions of arrays, with their large arguments donated.

The forward pass is bucketed by token count and the sampler by row count. Between them the hidden
states have one fixed shape, so the number of programs is the sum of the buckets, not their product.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ....sampling.shapes import Array
from ...distributed.sharding import REPLICATED, SHARDED
from ...models.decoder import Hidden
from ..layer_groups import LayerGroup, Wiring, fewest_groups, group_layers
from ..layout import Leaves, ModelLayout
from .draft_loop import draft_loop
from .forward import Caches, ForwardPass
from .on_mesh import (
    GRAMMAR_MASK,
    HELD_ROWS,
    INPUT,
    KV_CACHES,
    PAGE_TABLES,
    SAMPLER_STATE,
    UPDATED_WEIGHTS,
    WEIGHTS,
    jit_on_mesh,
)
from .recent import Recent
from .sampling import Sampling


class ForwardWeights(NamedTuple):
    embed_and_head: Leaves
    layers: list[list[Leaves]]  # for each of `Programs.layer_groups`
    head: Leaves  # empty unless a head drafts


class _Stages(NamedTuple):
    prepare_inputs: Any
    layers: list[Any]
    finish: Any


# The padded hidden states and a head's features, then the page tables and the caches.
Forwarded = tuple[tuple[Hidden, Hidden | None], list[Array], Caches]


class Programs:
    """The jitted functions of one model. Weights are arguments, or XLA would compile them in."""

    def __init__(self, layout: ModelLayout) -> None:
        model, sampling = ForwardPass(layout), Sampling(layout)
        jit = functools.partial(jit_on_mesh, layout.mesh)

        self.sample = jit(
            sampling.verify if layout.limits.max_drafts else sampling.sample,
            [WEIGHTS, INPUT, INPUT, INPUT, GRAMMAR_MASK, SAMPLER_STATE, INPUT],
        )
        self.score_prompt = jit(sampling.score_prompt, [WEIGHTS, INPUT, INPUT])
        self.admit = jit(sampling.admit, [INPUT, PAGE_TABLES, SAMPLER_STATE])
        self.recount = jit(sampling.recount, [INPUT, SAMPLER_STATE])
        self.hold = jit(sampling.hold, [INPUT, INPUT, HELD_ROWS])

        kinds, args = (None, *layout.arch.layers), [UPDATED_WEIGHTS, INPUT, INPUT]
        writers = {kind: jit(model.adapter_writer(kind), args, SHARDED) for kind in set(kinds)}
        self.write_adapter = [writers[kind] for kind in kinds]  # for each weight group

        self.guess = jit(sampling.guess, [INPUT, INPUT, INPUT])
        self.propose = jit(sampling.propose, [WEIGHTS, WEIGHTS, INPUT, INPUT, INPUT, INPUT])
        self.set_pages = jit(sampling.set_pages, [INPUT, PAGE_TABLES])
        self.run_head = jit(
            model.run_head,
            [WEIGHTS, WEIGHTS, INPUT, PAGE_TABLES, *[INPUT] * 4, HELD_ROWS, KV_CACHES],
            outputs=(REPLICATED, REPLICATED, SHARDED),
        )
        self.draft = layout.draft and Programs(layout.draft)
        self.draft_loop = None
        if self.draft and layout.has_draft_loop:
            self.draft_loop = jit(
                draft_loop(self.draft._whole_forward, sampling),
                [WEIGHTS, *[INPUT] * 5, PAGE_TABLES, KV_CACHES],
                outputs=(REPLICATED, REPLICATED, REPLICATED, SHARDED),
            )

        # Calls to the native CPU kernels compile in no time, and each dispatch takes a core from
        # them. So there the forward pass is one fused program, and elsewhere it runs in stages.
        self._is_fused, self._taps = layout.numerics.native, layout.head.taps if layout.head else ()
        cut = fewest_groups if self._is_fused else group_layers
        self.layer_groups: list[LayerGroup] = cut(layout.arch.layers, layout.cache, self._taps)

        def forward(weights: ForwardWeights, *step: Any) -> Forwarded:
            layers = [model.layers_of(group.wiring) for group in self.layer_groups]
            stages = _Stages(model.prepare_inputs, layers, model.finish)
            return self._run_stages(stages, operator.call, weights, *step)

        self._whole_forward = forward
        self._fused_forward = jit(
            forward,
            [WEIGHTS, INPUT, PAGE_TABLES, INPUT, KV_CACHES],
            outputs=(REPLICATED, REPLICATED, SHARDED),
        )

        @functools.cache  # groups that are wired alike share one program
        def jit_layers(wiring: Wiring) -> Any:
            args = [WEIGHTS, INPUT, KV_CACHES, INPUT, INPUT]
            return jit(model.layers_of(wiring), args, outputs=(REPLICATED, SHARDED))

        self._stages = _Stages(
            jit(model.prepare_inputs, [WEIGHTS, INPUT, PAGE_TABLES, INPUT]),
            [jit_layers(group.wiring) for group in self.layer_groups],
            jit(model.finish, [WEIGHTS, WEIGHTS, INPUT, INPUT, INPUT]),
        )

    def arrange(self, ends: Leaves, layers: list[Leaves], head: Leaves) -> ForwardWeights:
        groups = [[layers[index] for index in group.layers] for group in self.layer_groups]
        return ForwardWeights(ends, groups, head)

    def forward(
        self,
        call: Callable[..., Any],
        weights: ForwardWeights,
        packed: Any,
        page_tables: list[Array],
        recent: Recent,
        caches: Caches,
    ) -> Forwarded:
        """Run the forward pass.

        Each program goes through `call(program, *args)`: the executor runs it, and the tracer only
        traces it.
        """
        step = weights, packed, page_tables, recent, caches
        if self._is_fused:
            return call(self._fused_forward, *step)
        return self._run_stages(self._stages, call, *step)

    def _run_stages(
        self,
        stages: _Stages,
        call: Callable[..., Any],
        weights: ForwardWeights,
        packed: Any,
        page_tables: list[Array],
        recent: Recent,
        caches: Caches,
    ) -> Forwarded:
        ends = weights.embed_and_head
        x, context, plans, tables = call(stages.prepare_inputs, ends, packed, page_tables, recent)
        tapped = [x] * self._taps.count(0)
        for group, stage, own in zip(self.layer_groups, stages.layers, weights.layers, strict=True):
            own_caches, own_plans = group.select(caches, plans)
            x, written = call(stage, own, x, own_caches, context, own_plans)
            caches = group.put_back(caches, written)
            tapped += [x] * self._taps.count(group.layers.stop)
        outputs = call(stages.finish, ends, weights.head, x, tapped, context.step.num_valid)
        return outputs, tables, caches
