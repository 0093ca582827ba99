"""Calls a native kernel from JAX. All activations are float32.

`num_valid` counts the leading rows that are not padding. Padding rows cost nothing, and their
outputs are uninitialised. A row's result never depends on other rows or on the number of threads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from ..tiling import pad_axis as pad_axis
from .build import ffi_target

LANES = 16


def call(
    kernel: str, results: Any, *arrays: Any, options: Sequence[float] = (0,), aliases: Any = None
) -> Any:
    """Call a kernel. The arrays and the options must be in the order of its binding."""
    bound = jax.ffi.ffi_call(ffi_target(kernel), results, input_output_aliases=aliases)
    given = (np.zeros(0, np.float32) if x is None else x for x in arrays)
    return bound(*given, options=np.array(options, np.float64))


def floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def ints(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)
