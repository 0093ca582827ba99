"""The precision of matrix products."""

import jax.numpy as jnp
from jax import lax

from ...sampling.shapes import Array


def precision_for(x: Array) -> lax.Precision | None:
    """Accelerators round float32 inputs to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
