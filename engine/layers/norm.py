"""RMSNorm and LayerNorm, in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float
from ..architecture import Architecture
from ..config import Numerics
from ..kernels.cpu.rowwise import NormWeights, normalise
from .params import Tensors, concat_tensors, optional_param


class Norm(nnx.Module):
    def __init__(
        self,
        tensors: Tensors,
        arch: Architecture,
        name: str,
        *,
        offset: float | None = None,
        eps: float | None = None,
        scale: float = 1.0,
    ) -> None:
        """The weight is `(stored + offset) * scale`. `offset` and `eps` default to the model's."""
        self.eps, self.subtract_mean = arch.norm_eps if eps is None else eps, arch.layer_norm
        weight = concat_tensors(tensors, (name,), "weight", "float32")
        self.weight = nnx.Param((weight + (arch.norm_offset if offset is None else offset)) * scale)
        self.bias = optional_param(tensors, (name,), "bias")

    def __call__(
        self, x: Float[Array, "*rows size"], num_valid: Array
    ) -> Float[Array, "*rows size"]:
        if self.subtract_mean:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps) * self.weight[...]
        return x if self.bias is None else x + self.bias[...]


class NativeNorm(Norm):
    def __call__(self, x: Float[Array, "rows size"], num_valid: Array) -> Float[Array, "rows size"]:
        return normalise(x, num_valid, norm_weights(self))


def make_norm(
    tensors: Tensors,
    arch: Architecture,
    numerics: Numerics,
    name: str,
    *,
    offset: float | None = None,
    eps: float | None = None,
    scale: float = 1.0,
) -> Norm:
    norm = NativeNorm if numerics.native else Norm
    return norm(tensors, arch, name, offset=offset, eps=eps, scale=scale)


def constant_norm(size: int, arch: Architecture, numerics: Numerics, weight: float = 1.0) -> Norm:
    """Make a norm that has no stored weight."""
    return make_norm({"norm.weight": jnp.zeros(size)}, arch, numerics, "norm", offset=weight)


def norm_weights(norm: Norm | None) -> NormWeights:
    if norm is None:
        return NormWeights()
    return NormWeights(norm.weight[...], None if norm.bias is None else norm.bias[...], norm.eps)
