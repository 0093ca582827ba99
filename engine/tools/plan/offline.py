"""Compiles the engine's own programs at their largest buckets, from shapes alone."""

from typing import Generic, NamedTuple, TypeVar

from jax.stages import Compiled, Traced

from ...config import EngineConfig
from ...distributed.sharding import choose_mesh
from ...loader.checkpoint import Checkpoint
from ...runner.backend_selector import backend_named
from ...runner.layout import ModelLayout, plan_layout
from ...runner.precompile import Tracer, compile_each
from ...runner.programs import Programs
from .targets import Target

Program = TypeVar("Program")


class Step(NamedTuple, Generic[Program]):
    prepare_inputs: Program
    layers: list[Program]  # for each run of layers, down the whole stack
    draw: Program
    score_prompt: Program


def layout_for(config: EngineConfig, target: Target) -> ModelLayout:
    """What `serve` would decide on that machine, taking its kernel to pass the check."""
    source = Checkpoint(config)
    mesh = choose_mesh(
        source.arch, target.devices(), config.tensor_parallel_size, target.devices_on_a_host
    )
    return plan_layout(
        config,
        source,
        mesh,
        target.memory,
        lambda name, page_size, _, numerics, __: backend_named(name, page_size, numerics.platform),
        target.platform,
    )


def trace_step(layout: ModelLayout) -> Step[Traced]:
    tracer, limits = Tracer(layout, Programs(layout)), layout.limits
    prepare_inputs, layers = tracer.forward(limits.max_num_batched_tokens)
    return Step(prepare_inputs, layers, tracer.draw(limits.row_buckets[-1]), tracer.score_prompt())


def compile_step(layout: ModelLayout) -> Step[Compiled]:
    prepare_inputs, layers, draw, score_prompt = trace_step(layout)
    distinct = dict.fromkeys([draw, *layers, score_prompt, prepare_inputs])
    compiled = dict(zip(distinct, compile_each(distinct, layout.numerics.platform), strict=True))
    return Step(
        compiled[prepare_inputs],
        [compiled[each] for each in layers],
        compiled[draw],
        compiled[score_prompt],
    )
