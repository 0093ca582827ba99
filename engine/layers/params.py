"""Builds a layer's parameters from this device's shard of the checkpoint's tensors."""

from collections.abc import Mapping

import jax.numpy as jnp
from flax import nnx

from ...sampling.shapes import Array

Tensors = Mapping[str, Array]  # by the names of models/tensors.py, such as "query.weight"


def concat_tensors(
    tensors: Tensors, names: tuple[str, ...], part: str, dtype: str, axis: int = 0
) -> Array:
    """Concatenate one `part`, such as "bias", of several modules. All but int8 becomes `dtype`."""
    pieces = [tensors[f"{name}.{part}"] for name in names]
    return jnp.concatenate([p if p.dtype == jnp.int8 else p.astype(dtype) for p in pieces], axis)


def optional_param(
    tensors: Tensors, names: tuple[str, ...], part: str, axis: int = 0
) -> nnx.Param | None:
    """Concatenate `part` in float32, or return None if the modules do not have it."""
    if f"{names[0]}.{part}" not in tensors:
        return None
    return nnx.Param(concat_tensors(tensors, names, part, "float32", axis))
