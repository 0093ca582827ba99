"""The dense MLP."""

from dataclasses import dataclass, replace
from typing import Self

from flax import nnx

from ...sampling.shapes import Array, Float
from ..architecture import Architecture
from ..architecture.specs import Specs, matrix
from ..config import Numerics
from .linear import make_linear
from .norm import Norm
from .params import Tensors


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    intermediate_size: int
    gated: bool = True  # it has a gate projection, as in SwiGLU
    bias: bool = False
    prefix: str = ""  # of its modules' names

    experts = experts_per_token = 0

    @property
    def up_names(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in (("gate", "up") if self.gated else ("up",)))

    def specs(self, arch: Architecture) -> Specs:
        hidden, inner, specs = arch.hidden_size, self.intermediate_size, {}
        for name in self.up_names:
            specs |= matrix(name, mlp=inner, hidden=hidden, biased=self.bias)
        return specs | matrix(f"{self.prefix}down", hidden=hidden, mlp=inner, biased=self.bias)

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "Mlp":
        return Mlp(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        # Products give float32, and the next one's input is a narrower copy of that.
        return (10 if self.gated else 6) * self.intermediate_size // devices

    def narrowed(self) -> Self:
        return replace(self, intermediate_size=100)


class Mlp(nnx.Module):
    """Without `reduces`, each device returns its own term of the output, for the caller to sum."""

    def __init__(
        self,
        tensors: Tensors,
        arch: Architecture,
        config: DenseConfig,
        numerics: Numerics,
        reduces: bool = True,
    ) -> None:
        self.up = make_linear(tensors, numerics, *config.up_names, activation=arch.activation)
        self.down = make_linear(tensors, numerics, f"{config.prefix}down", split_inputs=reduces)

    def __call__(
        self, x: Array, num_valid: Array, *, norm: Norm | None, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        return self.down(self.up(x, num_valid, norm=norm), num_valid, residual=residual)
