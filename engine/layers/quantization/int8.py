"""int8 quantization with one float32 scale for each row. A non-finite row gets a NaN scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from ....sampling.shapes import Array, Float, Int
from ...architecture.specs import Spec
from .method import Part

_TINY = 1e-30


@dataclass(frozen=True)
class Int8:
    """The method of `--quantization int8`. On a CPU, its products round the activations too."""

    def parts(self, weight: Spec) -> dict[str, Part]:
        scale = weight._replace(axes=weight.axes[:-1], shape=weight.shape[:-1], is_large=False)
        return {"weight": Part(weight, "int8"), "scale": Part(scale)}

    def quantize(self, weight: Array) -> dict[str, Array]:
        return dict(zip(("weight", "scale"), quantize_weights(weight), strict=True))

    def alignment(self, inputs: int, devices: int) -> int:
        return 1

    def bind(self, shards: dict[str, Array], weight: Spec) -> dict[str, Any]:
        return shards


def quantize_weights(
    x: Float[Array, "*rows size"],
) -> tuple[Int[Array, "*rows size"], Float[Array, "*rows"]]:
    """Quantize symmetrically, by output channel: `x` is about `quantized * scale`."""
    x = x.astype(jnp.float32)
    absmax = _row_max(jnp.abs(x))
    quantized = jnp.round(x * (127 / jnp.maximum(absmax, _TINY))[..., None])
    return quantized.astype(jnp.int8), jnp.where(absmax < jnp.inf, absmax / 127, jnp.nan)


def quantize_activations(
    x: Float[Array, "rows size"], all_reduce: Callable[[Array], Array] = lambda bound: bound
) -> tuple[Int[Array, "rows size"], Int[Array, "rows 1"], Float[Array, "rows 1"]]:
    """Quantize asymmetrically, by token: `x` is about `(quantized + zero_point) * scale`.

    Activations are skewed, hence the zero point. Where a row is sharded, `all_reduce` takes the
    maximum of its bounds over the devices.
    """
    above, below = (all_reduce(jnp.maximum(_row_max(side), 0))[:, None] for side in (x, -x))
    scale = jnp.maximum(above + below, _TINY) / 254
    zero_point = jnp.round((above - below) / (2 * scale))
    quantized = jnp.round(x * (1 / scale)) - zero_point  # the cast saturates
    return (
        quantized.astype(jnp.int8),
        zero_point.astype(jnp.int32),
        jnp.where(scale < jnp.inf, scale, jnp.nan),
    )


def _row_max(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), jnp.inf, x).max(axis=-1)
