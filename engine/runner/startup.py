"""Loads a model onto its devices on every host, and tries again with less if its kernels fail."""

import functools
import gc
import logging
from collections.abc import Collection
from dataclasses import replace

import jax
from jax.sharding import Mesh

from ..config import EngineConfig
from ..distributed.compilations import persist_compilations
from ..distributed.devices import usable_memory
from ..distributed.multihost import Hosts
from ..distributed.sharding import choose_mesh
from ..loader.assemble import FlatModule, Reader, Weights, load_weights, precompile_updates
from ..loader.checkpoint import Checkpoint
from ..loader.dummy import dummy_reader
from ..loader.heads import DrafterSource, open_drafter
from ..loader.heads.checkpoint import HeadCheckpoint
from .backends.backend_selector import (
    BARE_TPU_KERNEL,
    TPU_OPTIONS,
    choose_backend,
    disabled_options,
)
from .backends.fallback import KernelError, on_all_hosts, report_fallback
from .executor import Command, Executor
from .input_batch import pack_step
from .layout import ModelLayout
from .layout_planner import plan_layout
from .memory import gigabytes, report_share
from .precompile import compile_ahead
from .programs import Programs
from .weight_updates import WeightUpdater

logger = logging.getLogger(__name__)


def start_executor(
    config: EngineConfig,
    source: Checkpoint,
    hosts: Hosts,
    shares_process: bool = False,
    expects_updates: bool = False,
) -> Executor:
    """Load the model with its platform's kernels or, if they fail, with the XLA backend."""
    devices, arch = hosts.devices(), source.arch
    drafter = open_drafter(config, source)
    persist_compilations()
    disabled = disabled_options(config)
    flags = [config.attention_backend, disabled, config.tensor_parallel_size, config.load_format]
    flags += [source.lora, expects_updates]
    flags.append(config.speculative_config and replace(config.speculative_config, model=None))
    hosts.check_same_on_all_hosts("their model or flags", repr([arch, source.quantization, flags]))
    mesh = choose_mesh(arch, devices, config.tensor_parallel_size, jax.local_device_count())
    share = config.gpu_memory_utilization
    free = hosts.all_reduce_min(usable_memory(mesh.local_devices, share, shares_process))
    free = hosts.host_memory // mesh.size if hosts.host_memory else free
    report_share(config, mesh.devices[0].platform, free)
    executor = _load_or_fall_back(config, source, drafter, hosts, mesh, free)
    if expects_updates:
        precompile_updates(executor.layout.arch, executor.layout.numerics, mesh)
        hosts.barrier()
    return executor


def _load_or_fall_back(
    config: EngineConfig,
    source: Checkpoint,
    drafter: DrafterSource,
    hosts: Hosts,
    mesh: Mesh,
    free: int,
) -> Executor:
    try:
        return _load(config, source, drafter, hosts, mesh, free, disabled_options(config))
    except KernelError as error:
        fault = str(error)
    gc.collect()  # the failed attempt's weights and cache must go first
    wanted = config.attention_backend
    if (mesh.devices[0].platform if wanted == "auto" else wanted) == "tpu":
        report_fallback(fault, BARE_TPU_KERNEL)
        try:
            return _load(config, source, drafter, hosts, mesh, free, TPU_OPTIONS)
        except KernelError as error:
            fault = str(error)
        gc.collect()
    try:
        executor = _load(
            replace(config, attention_backend="xla"), source, drafter, hosts, mesh, free
        )
    except Exception:  # the kernels may be blameless, so this error is the one to raise
        logger.error("The start failed with the XLA backend too. With the kernels, %s", fault)
        raise
    report_fallback(fault)
    return executor


def _load(
    config: EngineConfig,
    source: Checkpoint,
    drafter: DrafterSource,
    hosts: Hosts,
    mesh: Mesh,
    free: int,
    disabled: Collection[str] = (),
) -> Executor:
    """Raises `KernelError` on every host if an accelerator's kernels fail at a served shape."""
    choose = functools.partial(
        choose_backend,
        all_agree=lambda passed: bool(hosts.all_reduce_min(passed)),
        disabled=disabled,
        drafts=config.speculative_config is not None,
    )

    def plan() -> ModelLayout:
        layout = plan_layout(config, source, mesh, free, choose, drafter=drafter)
        hosts.check_same_on_all_hosts("their flags", repr([layout.numerics, layout.limits]))
        return layout

    def reader(source: Checkpoint, layout: ModelLayout) -> Reader:
        return dummy_reader(layout.arch, layout.numerics.dtype, mesh) if dummy else source.reader()

    def architectures() -> list[object]:
        own = drafter.head if isinstance(drafter, HeadCheckpoint) else drafter and drafter.arch
        return [source.arch, own]

    stated, layout, dummy = architectures(), plan(), config.load_format == "dummy"
    read = reader(source, layout)
    if isinstance(drafter, HeadCheckpoint):
        drafter.resolve()
    elif drafter and not dummy:
        drafter.reader()
    if architectures() != stated:  # the weights differ from what config.json told of them
        hosts.barrier()
        layout = plan()
    arch, numerics = layout.arch, layout.numerics
    # Compiling comes first, so that its memory does not come on top of the weights and the cache.
    logger.info("Warming up: compiling every shape, or loading it from an earlier run")
    programs, has_kernels = Programs(layout), layout.backend.name in ("gpu", "tpu")
    if has_kernels:
        on_all_hosts(hosts, lambda: compile_ahead(layout, programs), "a step does not compile")
    else:
        compile_ahead(layout, programs)
        hosts.barrier()
    logger.info(
        "Loading %s of %s in %s",
        gigabytes(layout.shapes.bytes_per_device * mesh.size),
        "random weights" if dummy else "weights",
        source.quantization or numerics.weight_dtype,
    )
    weights = load_weights(read, arch, numerics, mesh)
    drafter_weights: Weights | FlatModule | None = None
    if isinstance(drafter, HeadCheckpoint):
        drafter_weights = drafter.load(numerics, mesh)
    elif drafter and (draft := layout.draft):
        drafter_weights = load_weights(reader(drafter, draft), draft.arch, draft.numerics, mesh)
    executor = Executor(
        layout, programs, weights, drafter_weights, WeightUpdater(config, source, layout, hosts)
    )
    hosts.barrier()  # a host that starts slowly would make the first collective time out

    def run_forward(tokens: int) -> None:
        executor.run(Command.FORWARD, pack_step([], layout.limits, tokens))
        jax.block_until_ready((executor.hidden, executor.caches))
        if draft := executor.draft:
            executor.run(Command.DRAFT_FORWARD, pack_step([], draft.layout.limits, tokens))
            jax.block_until_ready((draft.hidden, draft.caches))

    # A kernel is loaded at its first launch. In the warm-up, followers could no longer fall back.
    for tokens in layout.limits.token_buckets if has_kernels else ():
        failure = f"a step of {tokens} tokens does not run"
        on_all_hosts(hosts, functools.partial(run_forward, tokens), failure, has_collectives=True)
    return executor
