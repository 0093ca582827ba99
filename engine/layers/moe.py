"""A mixture of experts, in which each token is multiplied only by the experts chosen for it."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import all_reduce_sum
from ..kernels.cpu.linear import linear, pack
from ..kernels.cpu.routing import mix, route
from ..kernels.matmul import dot
from ..kernels.tiling import assign_tiles, exclusive_cumsum
from ..specs import Specs, matrix, small
from .activation import activate
from .linear.cpu import NativeLinear
from .linear.experts import ExpertMatrices
from .linear.xla import add_residual
from .norm import Norm
from .params import Tensors, concat_tensors

MAX_TILE_ROWS = 128


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int
    experts_per_token: int
    intermediate_size: int
    renormalize: bool  # scale the top-k routing weights to sum to 1

    def specs(self, arch: Architecture) -> Specs:
        experts, hidden, inner = self.experts, arch.hidden_size, self.intermediate_size
        return (
            small("router", experts=experts, hidden=hidden)
            | matrix("expert_gate", experts=experts, expert_mlp=inner, hidden=hidden)
            | matrix("expert_up", experts=experts, expert_mlp=inner, hidden=hidden)
            | matrix("expert_down", experts=experts, hidden=hidden, expert_mlp=inner)
        )

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> nnx.Module:
        return (NativeSparseMoe if numerics.native else SparseMoe)(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        per_row = 10 * self.intermediate_size // devices + 4 * arch.hidden_size
        return self.experts_per_token * per_row

    def narrowed(self) -> Self:
        return replace(self, experts=5, experts_per_token=2, intermediate_size=40)


class SparseMoe(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, moe: MoeConfig, numerics: Numerics
    ) -> None:
        self.arch, self.moe, self.numerics = arch, moe, numerics
        self.router = nnx.Param(concat_tensors(tensors, ("router",), "weight", "float32"))
        self.up = ExpertMatrices(tensors, numerics, "expert_gate", "expert_up")
        self.down = ExpertMatrices(tensors, numerics, "expert_down")

    def __call__(
        self, x: Array, num_valid: Array, *, norm: Norm, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        moe, x = self.moe, norm(x, num_valid)
        probabilities = jax.nn.softmax(dot(x, self.router[...]))
        topk_weights, topk_ids = lax.top_k(probabilities, moe.experts_per_token)
        if moe.renormalize:
            topk_weights /= topk_weights.sum(axis=-1, keepdims=True)

        # One row for each pair of a token and a chosen expert, sorted by expert.
        order = jnp.argsort(topk_ids.reshape(-1))
        experts, rows = topk_ids.reshape(-1)[order], x[order // moe.experts_per_token]
        sizes = (experts == jnp.arange(moe.experts)[:, None]).sum(axis=1)
        if self.numerics.expert_kernel or self.numerics.platform == "tpu":
            inner = activate(self.up.ragged(rows, experts, sizes), self.arch.activation, gated=True)
            rows = self.down.ragged(inner, experts, sizes)
        else:  # on a CPU or GPU, XLA would expand `ragged_dot` to every row times every expert
            rows = self._loop_over_tiles(rows, sizes)
        by_token = rows[jnp.argsort(order)].reshape(*topk_weights.shape, -1)
        y = (by_token * topk_weights[..., None]).sum(axis=1)
        return add_residual(residual, all_reduce_sum(y, self.numerics.dtype))

    def _loop_over_tiles(
        self, rows: Float[Array, "rows hidden"], sizes: Int[Array, "experts"]
    ) -> Float[Array, "rows hidden"]:
        """Run the experts one fixed-size tile of rows at a time.

        A tile may write past its expert's last row; the tiles that follow overwrite those rows.
        """
        count = rows.shape[0]
        size = min(MAX_TILE_ROWS, max(2, -(-2 * count // sizes.shape[0])))
        tiles = -(-sizes // size)
        experts, nth, _ = assign_tiles(tiles, count // size + min(count, len(sizes)))
        starts = exclusive_cumsum(sizes)[experts] + nth * size
        rows = jnp.pad(rows, ((0, size), (0, 0)))

        def run_tile(tile: Array, out: Array) -> Array:
            expert, start = experts[tile], starts[tile]
            inner = self.up.single(lax.dynamic_slice_in_dim(rows, start, size), expert)
            y = self.down.single(activate(inner, self.arch.activation, gated=True), expert)
            return lax.dynamic_update_slice_in_dim(out, y, start, 0)

        return lax.fori_loop(0, tiles.sum(), run_tile, jnp.zeros_like(rows))[:count]


class NativeSparseMoe(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, moe: MoeConfig, numerics: Numerics
    ) -> None:
        self.moe = moe
        self.router = nnx.data(pack(tensors["router.weight"].astype(jnp.float32)))
        self.up = NativeLinear(
            tensors, numerics, "expert_gate", "expert_up", activation=arch.activation
        )
        self.down = NativeLinear(tensors, numerics, "expert_down", split_inputs=True)

    def __call__(
        self, x: Array, num_valid: Array, *, norm: Norm, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        moe, x = self.moe, norm(x, num_valid)
        logits = linear(x, num_valid, self.router, moe.experts)
        topk_weights, topk_ids = route(logits, num_valid, moe.experts_per_token, moe.renormalize)
        outputs = self.down(self.up(x, num_valid, experts=topk_ids), num_valid, experts=topk_ids)
        return add_residual(residual, mix(outputs, topk_weights, num_valid))
