"""Runs the experts that were chosen for each token, and sums their weighted outputs."""

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ...config import Numerics
from ...kernels.cpu.activation import Activation
from ...kernels.cpu.routing import mix
from ...kernels.tiling import assign_tiles, exclusive_cumsum
from ..activation import activate
from ..linear import make_linear
from ..linear.experts import ExpertMatrices
from ..params import Tensors
from .router import Choices

MAX_TILE_ROWS = 128


class Experts(nnx.Module):
    """Each device returns its own term of the output, for the caller to sum."""

    def __init__(
        self, tensors: Tensors, numerics: Numerics, count: int, activation: Activation
    ) -> None:
        self.count, self.activation = count, activation
        self.up = ExpertMatrices(tensors, numerics, "expert_gate", "expert_up")
        self.down = ExpertMatrices(tensors, numerics, "expert_down", split_inputs=True)

    def __call__(
        self, x: Float[Array, "tokens hidden"], num_valid: Array, choices: Choices
    ) -> Float[Array, "tokens hidden"]:
        # One row for each pair of a token and a chosen expert, sorted by expert.
        order = jnp.argsort(choices.ids.reshape(-1))
        experts, tokens = choices.ids.reshape(-1)[order], order // choices.ids.shape[1]
        sizes = (experts == jnp.arange(self.count)[:, None]).sum(axis=1)
        if self.up.has_ragged and self.down.has_ragged:
            inner = self.up.ragged(x[tokens], tokens, experts, sizes)
            inner = activate(inner, self.activation, gated=True)
            rows = self.down.ragged(inner, tokens, experts, sizes)
        else:
            rows = self._loop_over_tiles(x[tokens], tokens, sizes)
        by_token = rows[jnp.argsort(order)].reshape(*choices.ids.shape, -1)
        return (by_token * choices.weights[..., None]).sum(axis=1)

    def _loop_over_tiles(
        self,
        rows: Float[Array, "rows hidden"],
        tokens: Int[Array, "rows"],
        sizes: Int[Array, "experts"],
    ) -> Float[Array, "rows hidden"]:
        """Run the experts one fixed-size tile of rows at a time.

        A tile may write past its expert's last row; the tiles that follow overwrite those rows.
        """
        count = rows.shape[0]
        size = min(MAX_TILE_ROWS, max(2, -(-2 * count // sizes.shape[0])))
        tiles = -(-sizes // size)
        experts, nth, _ = assign_tiles(tiles, count // size + min(count, len(sizes)))
        starts = exclusive_cumsum(sizes)[experts] + nth * size
        rows, tokens = jnp.pad(rows, ((0, size), (0, 0))), jnp.pad(tokens, (0, size))

        def run_tile(tile: Array, out: Array) -> Array:
            expert, start = experts[tile], starts[tile]
            x, own = (lax.dynamic_slice_in_dim(each, start, size) for each in (rows, tokens))
            inner = activate(self.up.single(x, own, expert), self.activation, gated=True)
            y = self.down.single(inner, own, expert)
            return lax.dynamic_update_slice_in_dim(out, y, start, 0)

        return lax.fori_loop(0, tiles.sum(), run_tile, jnp.zeros_like(rows))[:count]


class NativeExperts(nnx.Module):
    """Every device returns the whole output, as from any `NativeLinear`."""

    def __init__(self, tensors: Tensors, numerics: Numerics, activation: Activation) -> None:
        self.up = make_linear(tensors, numerics, "expert_gate", "expert_up", activation=activation)
        self.down = make_linear(tensors, numerics, "expert_down", split_inputs=True)

    def __call__(
        self, x: Float[Array, "tokens hidden"], num_valid: Array, choices: Choices
    ) -> Float[Array, "tokens hidden"]:
        inner = self.up(x, num_valid, experts=choices.ids)
        return mix(self.down(inner, num_valid, experts=choices.ids), choices.weights, num_valid)
