"""A mixture of experts, in which each token is multiplied only by the experts chosen for it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import all_reduce_sum
from ..kernels.matmul import dot, precision_for
from ..kernels.tiling import deal, sums_before
from .activation import activate
from .linear import add_residual
from .norm import Norm
from .params import Tensors, concat_tensors, optional_param

MOST_TILE_ROWS = 128
MOST_KERNEL_INT8 = 2**31  # weights; Pallas's offsets overflow before it widens them, at 4 GiB


class ExpertMatrices(nnx.Module):
    """Held as [experts, inputs, outputs]: in the other order a TPU copies them at every step."""

    def __init__(self, tensors: Tensors, numerics: Numerics, *names: str) -> None:
        self.numerics, self.dtype = numerics, numerics.dtype
        self.weight = nnx.Param(
            concat_tensors(tensors, names, "weight", self.dtype, 1).swapaxes(1, 2)
        )
        self.scale = optional_param(tensors, names, "scale", 1)

    def ragged(
        self, x: Float[Array, "rows in"], experts: Int[Array, "rows"], sizes: Int[Array, "experts"]
    ) -> Float[Array, "rows out"]:
        """The rows are in the order of their experts."""
        x, weight = x.astype(self.dtype), self.weight[...]
        if self.numerics.expert_kernel:
            from ..kernels.gpu.grouped_matmul import ragged_dot  # Pallas is slow to import

            y = ragged_dot(x, weight, sizes, interpret=self.numerics.platform == "cpu")
        else:
            y = lax.ragged_dot(x, weight, sizes, precision_for(x), jnp.float32)
        return y if self.scale is None else y * self.scale[...][experts]

    def single(self, x: Float[Array, "rows in"], expert: Array) -> Float[Array, "rows out"]:
        x, weight = x.astype(self.dtype), self.weight[...][expert].astype(self.dtype)
        y = jnp.dot(x, weight, precision=precision_for(x), preferred_element_type=jnp.float32)
        return y if self.scale is None else y * self.scale[...][expert]


class SparseMoe(nnx.Module):
    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch, self.numerics = arch, numerics
        self.router = nnx.Param(concat_tensors(tensors, ("router",), "weight", "float32"))
        self.up = ExpertMatrices(tensors, numerics, "expert_gate", "expert_up")
        self.down = ExpertMatrices(tensors, numerics, "expert_down")

    def __call__(
        self, x: Array, live: Array, *, norm: Norm, residual: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        moe, x = self.arch.moe, norm(x, live)
        assert moe is not None
        shares, chosen = lax.top_k(jax.nn.softmax(dot(x, self.router[...])), moe.experts_per_token)
        if moe.normalised:
            shares /= shares.sum(axis=-1, keepdims=True)

        # One row for each pair of a token and a chosen expert, in the order of the experts.
        order = jnp.argsort(chosen.reshape(-1))
        experts, rows = chosen.reshape(-1)[order], x[order // moe.experts_per_token]
        sizes = (experts == jnp.arange(moe.experts)[:, None]).sum(axis=1)
        overflows = self.numerics.int8 and self.up.weight[...].size >= MOST_KERNEL_INT8
        if (self.numerics.expert_kernel and not overflows) or self.numerics.platform == "tpu":
            inner = activate(self.up.ragged(rows, experts, sizes), self.arch.activation, gated=True)
            rows = self.down.ragged(inner, experts, sizes)
        else:  # there XLA expands `ragged_dot` into a product of every row with every expert
            rows = self._tile_by_tile(rows, sizes)
        y = (rows[jnp.argsort(order)].reshape(*shares.shape, -1) * shares[..., None]).sum(axis=1)
        return add_residual(residual, all_reduce_sum(y, self.numerics.dtype))

    def _tile_by_tile(
        self, rows: Float[Array, "rows hidden"], sizes: Int[Array, "experts"]
    ) -> Float[Array, "rows hidden"]:
        """A tile is a run of one expert's rows. What it writes past them, later tiles replace."""
        count = rows.shape[0]
        size = min(MOST_TILE_ROWS, max(2, -(-2 * count // sizes.shape[0])))
        tiles = -(-sizes // size)
        experts, nth, _ = deal(tiles, count // size + min(count, len(sizes)))
        starts = sums_before(sizes)[experts] + nth * size
        rows = jnp.pad(rows, ((0, size), (0, 0)))

        def run_tile(tile: Array, out: Array) -> Array:
            expert, start = experts[tile], starts[tile]
            inner = self.up.single(lax.dynamic_slice_in_dim(rows, start, size), expert)
            y = self.down.single(activate(inner, self.arch.activation, gated=True), expert)
            return lax.dynamic_update_slice_in_dim(out, y, start, 0)

        return lax.fori_loop(0, tiles.sum(), run_tile, jnp.zeros_like(rows))[:count]
