"""Compiles the engine's own programs at their largest buckets, from shapes alone."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import jax
from jax.stages import Compiled, Lowered, Traced

from ..attention.choice import backend_named
from ..batch import pack_pairs, pack_step
from ..blueprint import Blueprint, draw_up
from ..config import EngineConfig
from ..executor import first_state
from ..mesh import choose_mesh
from ..programs import Programs
from ..source import ModelSource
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
    )


def trace_step(blueprint: Blueprint) -> Step[Traced]:
    programs, limits, shapes = Programs(blueprint), blueprint.limits, blueprint.shapes
    ends, rows = shapes.ends.leaves, limits.row_buckets[-1]
    state, page_table, last_tokens = jax.eval_shape(lambda: first_state(blueprint))
    begin = programs.begin.trace(
        ends, pack_step([], limits, limits.step_tokens), page_table, last_tokens
    )
    x, shared, _ = begin.out_info
    grammar = jax.ShapeDtypeStruct((rows, -(-blueprint.arch.vocab_size // 32)), "int32")
    draw = programs.draw.trace(ends, x, pack_pairs([], rows, 0), grammar, state, last_tokens)
    score_prompt = programs.score_prompt.trace(ends, x, pack_pairs([], limits.score_rows, 0))

    @functools.cache
    def trace_layers(program: jax.stages.Wrapped) -> Traced:
        group = programs.groups[programs.layers.index(program)]
        weights = [shapes.layers[index].leaves for index in group]
        return program.trace(weights, x, [blueprint.cache] * len(group), shared)

    return Step(begin, [trace_layers(program) for program in programs.layers], draw, score_prompt)


def compile_step(blueprint: Blueprint) -> Step[Compiled]:
    begin, layers, draw, score_prompt = trace_step(blueprint)
    lowered = {each: each.lower() for each in dict.fromkeys([draw, *layers, score_prompt, begin])}
    with ThreadPoolExecutor() as pool:
        compiled = dict(zip(lowered, pool.map(Lowered.compile, lowered.values()), strict=True))
    return Step(
        compiled[begin], [compiled[each] for each in layers], compiled[draw], compiled[score_prompt]
    )
