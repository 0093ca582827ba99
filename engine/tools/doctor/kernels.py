"""Checks this platform's kernels: attention, the native CPU kernels, and accelerators' products."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from ...attention.self_test import (
    FEW_TOKENS,
    SHORT_WINDOW,
    Case,
    plain_attention,
    run_case,
    tolerance,
)
from ...config import Numerics
from ...kernels.cpu import build
from ...kernels.quantized import WeightFormat
from ...loader.quantization.methods import with_int8
from ...models.registry import identify
from ...runner.backends import cpu_self_test, quantized_self_test
from ...runner.backends.backend_selector import backend_named
from .finding import Check, Finding
from .sharding import MODELS

ATTENTION_CASES = {
    "grouped heads": Case(32, 8, 128, "bfloat16"),
    "odd groups, small heads": Case(9, 3, 64, "float32", rows=FEW_TOKENS),
    "window and soft cap": Case(4, 2, 256, "bfloat16", window=SHORT_WINDOW, logit_softcap=2.0),
    "sinks": Case(8, 1, 64, "bfloat16", window=128, sinks=True),
    "latent cache in FP8": Case(16, 1, 576, "bfloat16", latent_size=512, fp8=True),
}


def _check_attention(case: Case) -> Finding:
    platform = jax.default_backend()
    backend = backend_named("auto", 64 if platform == "tpu" else 16, platform)
    error = np.abs(run_case(backend, case) - plain_attention(case)).max()
    return Finding(f"{type(backend).__name__}'s error", float(error), tolerance(case))


def _check_cpu_layers(weight_dtype: str) -> Finding:
    int8 = weight_dtype == "int8"
    stored_dtype = None if int8 else weight_dtype
    numerics = Numerics("float32", "cpu", int8, kernels="cpu", stored_dtype=stored_dtype)
    models = [identify(config)[1] for config, _ in MODELS.values()]
    models = list(map(with_int8, models)) if int8 else models
    errors = [
        cpu_self_test.layer_error_in_tolerances(arch, arch.layers[0], numerics) for arch in models
    ]
    return Finding("error in tolerances", max(errors), 1)


def _check_cpu_sampler() -> Finding:
    return Finding("error in tolerances", cpu_self_test.sampler_error_in_tolerances(), 1)


def _check_gpu_experts(int8: bool) -> Finding:
    from ...kernels.gpu.grouped_matmul import error_in_tolerances  # Triton may be missing

    error = error_in_tolerances(Numerics("bfloat16", "gpu", int8), 256, 384)
    return Finding("error in tolerances", error, 1)


def _check_quantized_product(grouped: bool) -> Finding:
    product = quantized_self_test.Product(WeightFormat("int4", 128, "float16", True), 1024, grouped)
    numerics = Numerics("bfloat16", jax.default_backend())
    error = quantized_self_test.error_in_tolerances(numerics, [product])
    return Finding("error in tolerances", error, 1)


def checks() -> Iterator[Check]:
    platform = jax.default_backend()
    for name, case in ATTENTION_CASES.items():
        yield f"attention: {name}", functools.partial(_check_attention, case)
    if platform == "cpu" and not build.why_unavailable():
        for dtype in "float32", "float16", "bfloat16", "int8":
            yield f"CPU kernels: {dtype} weights", functools.partial(_check_cpu_layers, dtype)
        yield "CPU kernels: sampler", _check_cpu_sampler
    if platform == "gpu":
        for name, int8 in ("bfloat16", False), ("int8", True):
            yield f"experts: {name}", functools.partial(_check_gpu_experts, int8)
    if platform != "cpu":
        for name, grouped in ("matrix", False), ("experts", True):
            yield (
                f"quantized product: int4 {name}",
                functools.partial(_check_quantized_product, grouped),
            )
