"""The native CPU kernels against the XLA path, for each type of weight."""

import functools
from collections.abc import Iterator

import jax

from ...config import Numerics
from ...kernels.cpu import build
from ...models.registry import identify
from ...runner import cpu_self_test
from .finding import Check, Finding
from .sharding import MODELS


def _compare(dtype: str) -> Finding:
    int8 = dtype == "int8"
    numerics = Numerics("float32", "cpu", int8, native=True, stored_dtype=None if int8 else dtype)
    models = [identify(config)[1] for config, _ in MODELS.values()]
    errors = [cpu_self_test.layer_disagreement(arch, arch.layers[0], numerics) for arch in models]
    return Finding("error in tolerances", max(errors), 1)


def checks() -> Iterator[Check]:
    if jax.default_backend() == "cpu" and not build.why_unavailable():
        for dtype in "float32", "float16", "bfloat16", "int8":
            yield f"CPU kernels: {dtype} weights", functools.partial(_compare, dtype)
        yield (
            "CPU kernels: sampler",
            lambda: Finding("error in tolerances", cpu_self_test.sampler_disagreement(), 1),
        )
