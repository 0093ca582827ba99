"""An integer matmul in the form that x86's VNNI instructions take: unsigned by signed bytes.

XLA runs it about twice as fast as one of two signed operands. `lax.dot_general` would first convert
both to one type, so this is a primitive of its own.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ...sampling.shapes import Array, Int, UInt


@functools.cache
def has_vnni() -> bool:
    try:
        return "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def unsigned_dot(a: UInt[Array, "m k"], b: Int[Array, "n k"]) -> Int[Array, "m n"]:
    """Compute `a @ b.T` in int32. It works only under `jax.jit`, as it has no eager rule."""
    return _product.bind(a, b)


def _lower(context: Any, a: Any, b: Any) -> list[Any]:
    result = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    contract_last = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    return [stablehlo.dot_general(result, a, b, contract_last)]


_product = Primitive("unsigned_dot")
_product.def_abstract_eval(
    lambda a, b: a.update(shape=(a.shape[0], b.shape[0]), dtype=np.dtype(np.int32))
)
mlir.register_lowering(_product, _lower, platform="cpu")
