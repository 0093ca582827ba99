"""The dense MLP, on either implementation of the linear layer."""

from flax import nnx

from ...sampling.shapes import Array, Float
from ..architecture import Architecture
from ..config import Numerics
from .cpu import NativeLinear
from .linear import Linear
from .norm import Norm
from .params import Tensors


class Mlp(nnx.Module):
    def __init__(
        self,
        tensors: Tensors,
        arch: Architecture,
        numerics: Numerics,
        linear: type[Linear | NativeLinear],
    ) -> None:
        names = ("gate", "up") if arch.gated else ("up",)
        self.up = linear(tensors, numerics, *names, activation=arch.activation)
        self.down = linear(tensors, numerics, "down", split_inputs=True)

    def __call__(
        self, x: Array, num_valid: Array, *, norm: Norm, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        return self.down(self.up(x, num_valid, norm=norm), num_valid, residual=residual)
