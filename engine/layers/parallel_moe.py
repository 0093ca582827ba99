"""Gemma 4's mixture: experts beside a dense MLP, each with its own norms before and after."""

from dataclasses import dataclass
from typing import Self

from flax import nnx

from ...sampling.shapes import Array, Float
from ..architecture import Architecture
from ..architecture.specs import Specs, small
from ..config import Numerics
from .linear.xla import add_residual
from .mlp import DenseConfig
from .moe import MoeConfig
from .norm import Norm, make_norm
from .params import Tensors


@dataclass(frozen=True)
class ParallelMoeConfig:
    dense: DenseConfig
    moe: MoeConfig

    @property
    def intermediate_size(self) -> int:
        return self.moe.intermediate_size

    @property
    def experts(self) -> int:
        return self.moe.experts

    @property
    def experts_per_token(self) -> int:
        return self.moe.experts_per_token

    def specs(self, arch: Architecture) -> Specs:
        specs = self.dense.specs(arch) | self.moe.specs(arch)
        for name in "dense_post_norm", "router_norm", "moe_norm", "moe_post_norm":
            specs |= small(name, hidden=arch.hidden_size)
        return specs

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "ParallelMoe":
        return ParallelMoe(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        return self.dense.temporaries(arch, devices) + self.moe.temporaries(arch, devices)

    def narrowed(self) -> Self:
        return type(self)(self.dense.narrowed(), self.moe.narrowed())


class ParallelMoe(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, config: ParallelMoeConfig, numerics: Numerics
    ) -> None:
        self.dense = config.dense.build(tensors, arch, numerics)
        self.dense_post_norm = make_norm(tensors, arch, numerics, "dense_post_norm")
        self.router_norm = make_norm(
            tensors, arch, numerics, "router_norm", scale=arch.hidden_size**-0.5
        )
        self.moe_norm = make_norm(tensors, arch, numerics, "moe_norm")
        self.moe = config.moe.build(tensors, arch, numerics)
        self.moe_post_norm = make_norm(tensors, arch, numerics, "moe_post_norm")

    def __call__(
        self, x: Array, num_valid: Array, *, norm: Norm | None, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        """The layer's `norm` serves the dense MLP alone."""
        dense = self.dense_post_norm(self.dense(x, num_valid, norm=norm), num_valid)
        router_input = self.router_norm(x, num_valid)
        routed = self.moe(x, num_valid, norm=self.moe_norm, router_input=router_input)
        return add_residual(residual, dense + self.moe_post_norm(routed, num_valid))
