"""The GPU's kernel for experts against NumPy."""

import functools
from collections.abc import Iterator

import jax

from ...config import Numerics
from .finding import Check, Finding


def _compare(int8: bool) -> Finding:
    from ...kernels.gpu.grouped_matmul import error_in_tolerances  # Pallas is slow to import

    return Finding(
        "error in tolerances", error_in_tolerances(Numerics("bfloat16", "gpu", int8), 256, 384), 1
    )


def checks() -> Iterator[Check]:
    if jax.default_backend() == "gpu":
        for name, int8 in ("bfloat16", False), ("int8", True):
            yield f"experts: {name}", functools.partial(_compare, int8)
