"""Compiles the engine's own programs at their largest buckets, from shapes alone."""

from typing import Generic, NamedTuple, TypeVar

from jax.stages import Compiled, Traced

from ...config import EngineConfig
from ...distributed.sharding import choose_mesh
from ...loader.checkpoint import ModelSource
from ...runner.backend_selector import backend_named
from ...runner.layout import Blueprint, draw_up
from ...runner.precompile import Tracer, compile_each
from ...runner.programs import Programs
from .targets import Target

Program = TypeVar("Program")


class Step(NamedTuple, Generic[Program]):
    begin: Program
    layers: list[Program]  # for each run of layers, down the whole stack
    draw: Program
    score_prompt: Program


def blueprint_for(config: EngineConfig, target: Target) -> Blueprint:
    """What `serve` would decide on that machine, taking its kernel to pass the check."""
    source = ModelSource(config)
    mesh = choose_mesh(
        source.arch, target.devices(), config.tensor_parallel_size, target.devices_on_a_host
    )
    return draw_up(
        config,
        source,
        mesh,
        target.memory,
        lambda name, page_size, _, numerics, __: backend_named(name, page_size, numerics.platform),
        target.platform,
    )


def trace_step(blueprint: Blueprint) -> Step[Traced]:
    tracer, limits = Tracer(blueprint, Programs(blueprint)), blueprint.limits
    begin, layers = tracer.forward(limits.step_tokens)
    return Step(begin, layers, tracer.draw(limits.row_buckets[-1]), tracer.score_prompt())


def compile_step(blueprint: Blueprint) -> Step[Compiled]:
    begin, layers, draw, score_prompt = trace_step(blueprint)
    distinct = dict.fromkeys([draw, *layers, score_prompt, begin])
    compiled = dict(zip(distinct, compile_each(distinct, blueprint.numerics.platform), strict=True))
    return Step(
        compiled[begin], [compiled[each] for each in layers], compiled[draw], compiled[score_prompt]
    )
