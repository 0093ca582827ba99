"""Chooses each token's experts, and their routing weights. The arithmetic is float32."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...architecture.specs import Specs, small
from ...config import Numerics
from ...kernels.cpu.linear import linear, pack
from ...kernels.cpu.routing import route
from ...kernels.matmul import dot, invariant_gpu_dot, needs_invariant_kernel
from ..linear.lora import LowRank, Projections
from ..params import Tensors, concat_tensors, optional_param


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    experts: int
    experts_per_token: int
    renormalize: bool  # scale the top-k routing weights to sum to 1
    router_bias: bool = False
    # Scores are sigmoids in place of a softmax. A stored correction is added to them for the choice
    # of experts, but not for their weights.
    sigmoid: bool = False
    groups: int = 1  # the experts form this many equal groups
    groups_per_token: int = 1  # only the groups whose best two scores have the largest sums compete
    routed_scale: float = 1.0  # multiplies every routing weight
    expert_scales: bool = False  # each expert's routing weight also has a stored factor

    def router_specs(self, hidden: int) -> Specs:
        specs = small("router", experts=self.experts, hidden=hidden, biased=self.router_bias)
        if self.sigmoid:
            specs |= small("router_correction", experts=self.experts)
        if self.expert_scales:
            specs |= small("expert_scales", experts=self.experts)
        return specs


class Choices(NamedTuple):
    weights: Float[Array, "tokens choices"]
    ids: Int[Array, "tokens choices"]


def router_lora(tensors: Tensors, numerics: Numerics, name: str) -> LowRank | None:
    return LowRank.empty(tensors, replace(numerics, dtype="float32"), Projections((name,)))


class Router(nnx.Module):
    def __init__(self, tensors: Tensors, config: RouterConfig, numerics: Numerics) -> None:
        self.config, self.numerics = config, numerics
        self.lora = nnx.data(router_lora(tensors, numerics, "router"))
        self.weight = nnx.Param(concat_tensors(tensors, ("router",), "weight", "float32"))
        self.bias = optional_param(tensors, ("router",), "bias")
        self.correction = optional_param(tensors, ("router_correction",), "weight")
        self.expert_scales = optional_param(tensors, ("expert_scales",), "weight")

    def __call__(self, x: Float[Array, "tokens hidden"], num_valid: Array) -> Choices:
        config, weight = self.config, self.weight[...]
        if needs_invariant_kernel(self.numerics):
            logits = invariant_gpu_dot(x, weight, self.numerics, transposed=True)
        else:
            logits = dot(x, weight)
        logits = logits if self.bias is None else logits + self.bias[...]
        logits = logits if self.lora is None else self.lora(x, logits, num_valid)
        if self.correction is None:
            weights, ids = lax.top_k(jax.nn.softmax(logits), config.experts_per_token)
        else:
            scores = jax.nn.sigmoid(logits)
            ranked = self._keep_best_groups(scores + self.correction[...])
            ids = lax.top_k(ranked, config.experts_per_token)[1]
            weights = _pick(scores, ids)
        if config.renormalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20  # sigmoids can all be zero
        if self.expert_scales is not None:
            weights *= _pick(self.expert_scales[...], ids)
        return Choices(weights * config.routed_scale, ids)

    def _keep_best_groups(self, ranked: Float[Array, "tokens experts"]) -> Array:
        """Put -inf in the other groups, with no sort. Ties go to the lowest group."""
        groups, wanted = self.config.groups, self.config.groups_per_token
        if wanted >= groups:
            return ranked
        grouped = ranked.reshape(len(ranked), groups, -1)
        is_best = jnp.arange(grouped.shape[-1]) == grouped.argmax(axis=-1, keepdims=True)
        sums = grouped.max(axis=-1) + jnp.where(is_best, -jnp.inf, grouped).max(axis=-1)
        own, theirs = sums[:, :, None], sums[:, None, :]
        ahead = (theirs > own) | ((theirs == own) & jnp.tri(groups, k=-1, dtype=bool))
        is_kept = ahead.sum(axis=-1, keepdims=True) < wanted
        return jnp.where(is_kept, grouped, -jnp.inf).reshape(ranked.shape)


def _pick(values: Float[Array, "*tokens experts"], ids: Int[Array, "tokens choices"]) -> Array:
    """Index the last axis with a masked sum, since a TPU gathers single numbers slowly."""
    is_picked = ids[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_picked, values[..., None, :], 0).sum(axis=-1)


class NativeRouter(nnx.Module):
    def __init__(self, tensors: Tensors, config: RouterConfig, numerics: Numerics) -> None:
        def stored(name: str) -> Array | None:
            return tensors[name].astype(jnp.float32) if name in tensors else None

        self.config, weight = config, tensors["router.weight"].astype(jnp.float32)
        self.matrix = nnx.data(pack(weight, bias=stored("router.bias")))
        self.lora = nnx.data(router_lora(tensors, numerics, "router"))
        self.correction = nnx.data(stored("router_correction.weight"))
        self.expert_scales = nnx.data(stored("expert_scales.weight"))

    def __call__(self, x: Float[Array, "tokens hidden"], num_valid: Array) -> Choices:
        config = self.config
        logits = linear(x, num_valid, self.matrix, config.experts)
        weights, ids = route(
            logits if self.lora is None else self.lora(x, logits, num_valid),
            num_valid,
            config.experts_per_token,
            config.renormalize,
            scale=config.routed_scale,
            groups=(config.groups, config.groups_per_token),
            correction=self.correction,
            expert_scales=self.expert_scales,
        )
        return Choices(weights, ids)
