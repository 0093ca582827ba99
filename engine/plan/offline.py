"""Compiles the engine's own programs at their largest buckets, from shapes alone."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
from jax.stages import Compiled

from ..attention.choice import backend_named
from ..batch import pack_pairs, pack_step
from ..blueprint import Blueprint, draw_up
from ..config import EngineConfig
from ..executor import first_state
from ..mesh import choose_mesh
from ..programs import Programs
from ..source import ModelSource
from .targets import Target


class CompiledStep(NamedTuple):
    begin: Compiled
    layers: list[Compiled]  # for each run of layers, down the whole stack
    draw: Compiled
    score_prompt: Compiled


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


def compile_step(blueprint: Blueprint) -> CompiledStep:
    programs, limits, shapes = Programs(blueprint), blueprint.limits, blueprint.shapes
    ends, rows = shapes.ends.leaves, limits.row_buckets[-1]
    state, page_table, last_tokens = jax.eval_shape(lambda: first_state(blueprint))
    begin = programs.begin.lower(
        ends, pack_step([], limits, limits.step_tokens), page_table, last_tokens
    )
    x, shared, _ = begin.out_info
    grammar = jax.ShapeDtypeStruct((rows, -(-blueprint.arch.vocab_size // 32)), "int32")
    draw = programs.draw.lower(ends, x, pack_pairs([], rows, 0), grammar, state, last_tokens)
    score_prompt = programs.score_prompt.lower(ends, x, pack_pairs([], limits.score_rows, 0))

    @functools.cache
    def lower_layers(program: jax.stages.Wrapped) -> jax.stages.Lowered:
        group = programs.groups[programs.layers.index(program)]
        weights = [shapes.layers[index].leaves for index in group]
        return program.lower(weights, x, [blueprint.cache] * len(group), shared)

    layers = [lower_layers(program) for program in programs.layers]
    distinct = list(dict.fromkeys([draw, *layers, score_prompt, begin]))
    with ThreadPoolExecutor() as pool:
        compiled = dict(zip(distinct, pool.map(jax.stages.Lowered.compile, distinct), strict=True))
    return CompiledStep(
        compiled[begin], [compiled[each] for each in layers], compiled[draw], compiled[score_prompt]
    )
