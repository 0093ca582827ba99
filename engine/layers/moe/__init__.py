"""A mixture of experts, in which each token is multiplied only by the experts chosen for it."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float
from ...architecture import Architecture
from ...architecture.specs import Specs, matrix, small
from ...config import Numerics
from ...distributed.sharding import all_reduce_products
from ...kernels.cpu.activation import ClampedSwiglu
from ...kernels.cpu.routing import add_gated
from ..linear.xla import add_residual
from ..mlp import DenseConfig, Mlp
from ..norm import Norm
from ..params import Tensors, optional_param
from .experts import Experts, NativeExperts
from .router import NativeRouter, Router, RouterConfig, router_lora


@dataclass(frozen=True, kw_only=True)
class MoeConfig(RouterConfig):
    intermediate_size: int
    expert_bias: bool = False
    activation: ClampedSwiglu | None = None  # of the routed experts, if it is not the model's
    shared_size: int = 0  # the width of a shared expert, which every token goes through
    shared_router: bool = False  # the shared expert's output is weighted by a sigmoid gate

    @property
    def shared(self) -> DenseConfig | None:
        size = self.shared_size
        return DenseConfig(intermediate_size=size, prefix="shared_") if size else None

    def specs(self, arch: Architecture) -> Specs:
        hidden, inner = arch.hidden_size, self.intermediate_size
        specs, count, biased = self.router_specs(hidden), self.experts, self.expert_bias
        for name in "expert_gate", "expert_up":
            specs |= matrix(name, experts=count, expert_mlp=inner, hidden=hidden, biased=biased)
        specs |= matrix(
            "expert_down", experts=count, hidden=hidden, expert_mlp=inner, biased=biased
        )
        specs |= self.shared.specs(arch) if self.shared else {}
        return specs | (small("shared_router", hidden=hidden) if self.shared_router else {})

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "SparseMoe":
        return SparseMoe(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        per_row = 10 * self.intermediate_size // devices + 4 * arch.hidden_size
        shared = self.shared.temporaries(arch, devices) if self.shared else 0
        return self.experts_per_token * per_row + shared

    def narrowed(self) -> Self:
        groups, shared_size = min(self.groups, 3), self.shared_size and 50
        return replace(
            self,
            experts=5 * groups,
            experts_per_token=2,
            groups=groups,
            groups_per_token=min(self.groups_per_token, 2),
            intermediate_size=40,
            shared_size=shared_size,
        )


class SparseMoe(nnx.Module):
    """In XLA, the routed and the shared experts have one all-reduce between them."""

    def __init__(
        self, tensors: Tensors, arch: Architecture, moe: MoeConfig, numerics: Numerics
    ) -> None:
        self.numerics, activation = numerics, moe.activation or arch.activation
        if numerics.native:
            self.router = NativeRouter(tensors, moe, numerics)
            self.experts = NativeExperts(tensors, numerics, activation)
        else:
            self.router = Router(tensors, moe, numerics)
            self.experts = Experts(tensors, numerics, moe.experts, activation)
        self.shared = moe.shared and Mlp(tensors, arch, moe.shared, numerics, numerics.native)
        self.shared_router = optional_param(tensors, ("shared_router",), "weight")
        self.shared_router_lora = nnx.data(router_lora(tensors, numerics, "shared_router"))

    def __call__(
        self,
        x: Array,
        num_valid: Array,
        *,
        norm: Norm,
        residual: Array | None = None,
        router_input: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        """The router reads `norm(x)`, as the experts do, unless it is given its own input."""
        x = norm(x, num_valid)
        choices = self.router(x if router_input is None else router_input, num_valid)
        y = self._add_shared(self.experts(x, num_valid, choices), x, num_valid)
        y = y if self.numerics.native else all_reduce_products(y, self.numerics)
        return add_residual(residual, y)

    def _add_shared(self, routed: Array, x: Array, num_valid: Array) -> Array:
        if self.shared is None:
            return routed
        if self.shared_router is None:
            return self.shared(x, num_valid, norm=None, residual=routed)
        shared, gate = self.shared(x, num_valid, norm=None), self.shared_router[...]
        lora = self.shared_router_lora
        adapted = lora and lora(x, jnp.zeros((len(x), 1)), num_valid)
        if self.numerics.native:
            return add_gated(routed, shared, x, gate, num_valid, adapted)
        logit = (x * gate).sum(axis=-1, keepdims=True)
        return routed + jax.nn.sigmoid(add_residual(adapted, logit)) * shared
