"""Chooses the attention backend, and runs its kernels' self-tests before they serve."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from jax.sharding import Mesh

from ...architecture import Architecture
from ...architecture.state import PagedState
from ...attention.backend import AttentionBackend
from ...attention.cpu import NativeAttention
from ...attention.delta_rule import self_test as delta_rule_self_test
from ...attention.gpu import GpuAttention
from ...attention.self_test import (
    FEW_TOKENS,
    MANY_TOKENS,
    cases_for,
    error_in_tolerances,
    with_drafts,
)
from ...attention.xla import XlaAttention
from ...attention.xla_cpu import CpuAttention
from ...config import EngineConfig, Numerics
from ...distributed.sharding import expert_shapes_per_device
from ...errors import StartupError
from ...kernels.cpu import build
from ...layers.gated_delta_net import GatedDeltaNetConfig
from . import cpu_self_test, quantized_self_test
from .fallback import KernelError, describe_failure, report_fallback

logger = logging.getLogger(__name__)

ChooseBackend = Callable[[str, int, Architecture, Numerics, Mesh], AttentionBackend]
Check = tuple[str, Callable[[], float]]  # its subject, and its error in tolerances

# These are fields of `TpuAttention`.
TPU_OPTIONS = "write_kernel", "tuned_blocks", "expert_tiling", "quantized_kernel"
BARE_TPU_KERNEL = "the attention kernel alone, in small blocks"


def disabled_options(config: EngineConfig) -> list[str]:
    return [option for option in TPU_OPTIONS if not getattr(config, f"tpu_{option}")]


def options_off(backend: AttentionBackend) -> list[str]:
    return [option for option in TPU_OPTIONS if not getattr(backend, option, True)]


def turn_off(backend: Any, options: Collection[str]) -> AttentionBackend:
    """Turn these options off. Only the TPU backend has any."""
    return replace(backend, **dict.fromkeys(options, False)) if backend.name == "tpu" else backend


def as_invariant(backend: Any, numerics: Numerics) -> AttentionBackend:
    """The backend in its batch-invariant form, if `numerics` ask for that."""
    return replace(backend, batch_invariant=True) if numerics.batch_invariant else backend


def backend_named(name: str, page_size: int, platform: str) -> AttentionBackend:
    """Build a backend, untested. Raises `KernelError` if it cannot be imported."""
    name = platform if name == "auto" else name
    if name == "tpu" == platform:
        try:
            from ...attention.tpu import TpuAttention  # on demand, since Pallas is slow to load
        except Exception as error:  # Pallas is experimental, so any name in it may be gone
            raise KernelError(describe_failure("attention cannot be imported", error)) from None
        return TpuAttention(page_size)
    if name == "gpu" and platform != "tpu":
        return GpuAttention(page_size, interpret=platform == "cpu")
    if name == "cpu" == platform:
        return (CpuAttention if build.why_unavailable() else NativeAttention)(page_size)
    if name != "xla":
        raise StartupError(f"--attention-backend {name} cannot run on a {platform.upper()}")
    return (CpuAttention if platform == "cpu" else XlaAttention)(page_size)


def backend_or_xla(name: str, page_size: int, platform: str) -> tuple[AttentionBackend, str | None]:
    """The backend called `name`, or else the XLA backend and why the other cannot be imported."""
    try:
        return backend_named(name, page_size, platform), None
    except KernelError as error:
        return backend_named("xla", page_size, platform), str(error)


def choose_backend(
    name: str,
    page_size: int,
    arch: Architecture,
    numerics: Numerics,
    mesh: Mesh,
    all_agree: Callable[[bool], bool] = bool,
    disabled: Collection[str] = (),
    drafts: bool = False,
) -> AttentionBackend:
    """The backend called `name` if its kernels pass their self-tests, or else the XLA backend.

    Choosing a backend also turns on its platform's other kernels, so those are tested too.
    `all_agree` is a collective, which tells whether every host passed it `True`. `disabled` names
    the `TPU_OPTIONS` that are not to be tried. `drafts` says that speculation is on, with which an
    accelerator's kernels differ.
    """
    backend, fault = backend_or_xla(name, page_size, numerics.platform)
    if name == "xla":
        return backend
    if not all_agree(backend.name != "xla"):
        if backend.name == "xla" and fault is None:
            logger.warning(
                "The slower XLA path serves in place of the CPU kernels: %s",
                build.why_unavailable(),
            )
        else:
            report_fallback(fault)
        return backend_named("xla", page_size, numerics.platform)
    backend = as_invariant(backend, numerics)
    if backend.name == "tpu":
        backend = turn_off(backend, disabled)
        backend = _without_failing_options(backend, arch, numerics, mesh.size, all_agree)
    find = find_cpu_fault if backend.name == "cpu" else partial(_first_fault, drafts=drafts)
    fault = find(backend, arch, numerics, mesh.size)
    if all_agree(fault is None):
        return backend
    if backend != turn_off(backend, TPU_OPTIONS):  # one may fail only with a window or a soft cap
        report_fallback(fault, BARE_TPU_KERNEL)
        return choose_backend(name, page_size, arch, numerics, mesh, all_agree, TPU_OPTIONS, drafts)
    report_fallback(fault)
    return backend_named("xla", page_size, numerics.platform)


def _without_failing_options(
    backend: Any,
    arch: Architecture,
    numerics: Numerics,
    devices: int,
    all_agree: Callable[[bool], bool],
) -> AttentionBackend:
    """Turn off each option of the TPU backend that fails on any host."""
    from .tpu_self_test import option_checks

    for option, subject, replacement, measure in option_checks(backend, arch, numerics, devices):
        fault = _run_self_test(subject, measure) if getattr(backend, option) else None
        if not all_agree(fault is None):
            report_fallback(fault, replacement)
            backend = turn_off(backend, [option])
    return backend


def _first_fault(
    backend: AttentionBackend,
    arch: Architecture,
    numerics: Numerics,
    devices: int,
    drafts: bool = False,
) -> str | None:
    """Run the self-tests at this model's shapes, and describe the first that fails."""
    # The CPU kernel runs the same code for few tokens as for many.
    batches = (MANY_TOKENS,) if backend.name == "cpu" else (FEW_TOKENS, MANY_TOKENS)
    states = [state for state in arch.states(devices) if isinstance(state, PagedState)]
    cases = [
        replace(case, rows=rows)
        for case in cases_for(states, numerics.dtype, numerics.cache_dtype)
        for rows in batches
    ]
    checks: list[Check] = [
        ("attention", partial(error_in_tolerances, backend, with_drafts(case) if drafts else case))
        for case in cases
    ]
    if backend.name == "gpu":
        checks += _gpu_checks(arch, numerics, devices, drafts)
    if backend.name == "cpu":
        checks += [
            ("a layer", partial(cpu_self_test.layer_error_in_tolerances, arch, kind, numerics))
            for kind in cpu_self_test.distinct_kinds(arch)
        ]
        checks.append(("the sampler", cpu_self_test.sampler_error_in_tolerances))
    return next(filter(None, (_run_self_test(*check) for check in checks)), None)


def _gpu_checks(
    arch: Architecture, numerics: Numerics, devices: int, drafts: bool
) -> Iterator[Check]:
    """Those of the kernels other than attention."""
    for sizes in expert_shapes_per_device(arch, devices):
        yield "the experts' product", partial(_gpu_experts_error, numerics, *sizes)
    if numerics.batch_invariant:
        yield "the batch-invariant product", partial(_gpu_product_error, numerics, arch.hidden_size)
    if products := quantized_self_test.quantized_products(arch, devices):
        measure = partial(quantized_self_test.error_in_tolerances, numerics, products)
        yield "the quantized product", measure
    for mixer in dict.fromkeys(kind.mixer for kind in arch.layers):
        if isinstance(mixer, GatedDeltaNetConfig):
            rule = mixer.rule(devices, replace(numerics, kernels="gpu"))
            measure = partial(
                delta_rule_self_test.error_in_tolerances,
                rule,
                numerics.dtype,
                drafts or numerics.batch_invariant,
            )
            yield "the delta rule", measure


def _gpu_experts_error(numerics: Numerics, inputs: int, outputs: int) -> float:
    from ...kernels.gpu import grouped_matmul  # here, so that a failed import fails the self-test

    return grouped_matmul.error_in_tolerances(numerics, inputs, outputs)


def _gpu_product_error(numerics: Numerics, size: int) -> float:
    from ...kernels.gpu import grouped_matmul

    return grouped_matmul.error_in_tolerances(numerics, size, size, transposed=True)


# A process loads one build of the CPU kernels, so a second engine need not check it again.
find_cpu_fault = cache(_first_fault)


def _run_self_test(kernel: str, measure: Callable[[], float]) -> str | None:
    try:
        error = measure()
    except ImportError as failure:
        return describe_failure(f"{kernel} cannot be imported", failure)
    except Exception as failure:  # lowering, the compilers and the runtime each have their own type
        return describe_failure(f"{kernel} does not compile or run", failure)
    return None if error <= 1 else f"{kernel} differs from its reference by {error:.3g} tolerances"
