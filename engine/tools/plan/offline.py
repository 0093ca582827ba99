"""Compiles the engine's own programs at their largest buckets, from shapes alone."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jax.sharding import Mesh
from jax.stages import Compiled, Traced

from ...config import EngineConfig
from ...distributed.sharding import choose_mesh
from ...errors import StartupError
from ...loader.checkpoint import Checkpoint
from ...loader.heads import DrafterSource, open_drafter
from ...runner.backends.backend_selector import backend_named, disabled_options, turn_off
from ...runner.backends.fallback import KernelError, describe_failure
from ...runner.layout import ModelLayout
from ...runner.layout_planner import plan_layout
from ...runner.precompile import Tracer, compile_each
from ...runner.programs import Programs
from .targets import Target

Program = TypeVar("Program")


class Step(NamedTuple, Generic[Program]):
    """The programs of one engine step, either traced or compiled."""

    prepare_inputs: Program
    layers: list[Program]  # one for each group of layers; groups that are alike repeat a program
    sample: Program
    score_prompt: Program
    drafter: list[Program]  # those of a draft model or a head, if there is either


def layout_for(
    config: EngineConfig, target: Target, devices: Sequence[Any] | None = None
) -> ModelLayout:
    """The layout that `serve` would choose on `target`, if its kernels passed their self-test.

    By default it is on the target's compile-only `devices`.
    """
    source = Checkpoint(config)
    _look_for_lm_head(source)
    if isinstance(drafter := open_drafter(config, source), Checkpoint):
        _look_for_lm_head(drafter)
    size = config.tensor_parallel_size
    mesh = choose_mesh(source.arch, devices or target.devices(), size, target.devices_on_a_host)
    free = target.usable_memory(config.gpu_memory_utilization, mesh.size)
    return untested_layout(config, source, mesh, free, target.platform, drafter)


def _look_for_lm_head(source: Checkpoint) -> None:
    if source.arch.tied_embeddings and source.folder == Path(source.model).expanduser():
        with suppress(StartupError):  # the folder need not have the weights
            source.reader()  # unties `arch` if they have a head of their own


def untested_layout(
    config: EngineConfig,
    source: Checkpoint,
    mesh: Mesh,
    free: int,
    platform: str,
    drafter: DrafterSource = None,
) -> ModelLayout:
    """`plan_layout` without the kernels' self-tests, so that nothing runs on the devices."""
    disabled = disabled_options(config)
    return plan_layout(
        config,
        source,
        mesh,
        free,
        lambda name, page_size, *_: turn_off(backend_named(name, page_size, platform), disabled),
        platform,
        drafter,
    )


def trace_step(layout: ModelLayout) -> Step[Traced]:
    tracer, limits = Tracer(layout, Programs(layout)), layout.limits
    # Every target is an accelerator, so the forward pass runs in stages.
    prepare_inputs, *layers, finish = tracer.forward(limits.token_buckets[-1])
    drafter = tracer.drafter_forward(limits.token_buckets[-1])
    if drafter:
        drafter.append(tracer.propose(limits.slot_buckets[-1]))
    if layout.head:  # then the last stage also makes the head's features, and does not only pad
        drafter.append(finish)
    sample = tracer.sample(limits.row_buckets[-1])
    return Step(prepare_inputs, layers, sample, tracer.score_prompt(), drafter)


def compile_step(layout: ModelLayout) -> Step[Compiled]:
    try:
        prepare_inputs, layers, sample, score_prompt, drafter = trace_step(layout)
    except Exception as error:  # Triton compiles during the trace, and has several types of error
        raise KernelError(describe_failure("a kernel does not compile", error)) from None
    distinct = dict.fromkeys([sample, *layers, score_prompt, prepare_inputs, *drafter])
    compiled = dict(zip(distinct, compile_each(distinct, layout.numerics.platform), strict=True))
    return Step(
        compiled[prepare_inputs],
        [compiled[each] for each in layers],
        compiled[sample],
        compiled[score_prompt],
        [compiled[each] for each in drafter],
    )
