"""The decoder's building blocks, each built from one device's piece of its tensors.

Matrices have the model's dtype, or int8. Sums and norms are float32. `live` counts the rows of a
step that are not padding: XLA computes all rows anyway, but the blocks of `native.py` do not.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture
from ..config import Numerics
from ..distributed.sharding import AXIS, all_reduce_max, all_reduce_sum, heads_per_device
from ..kernels.matmul import precision_for
from ..kernels.vnni import has_vnni, unsigned_dot
from .quantization import quantize_activations
from .rotary import CosSin, rotate

Tensors = Mapping[str, Array]

# Up to this many rows, a CPU multiplies in float32 nearly twice as fast with the weights first.
FEW_ROWS = 64

_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def dot(a: Float[Array, "m k"], b: Float[Array, "n k"]) -> Float[Array, "m n"]:
    sums = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    contract_last = (((1,), (1,)), ((), ()))
    return lax.dot_general(a, b, contract_last, precision_for(a), preferred_element_type=sums)


def _dot_on_cpu(x: Array, weight: Array) -> Array:
    if x.dtype == jnp.float32 and x.shape[0] <= FEW_ROWS:
        # The barrier stops XLA from folding the transpose back into the product.
        return lax.optimization_barrier(dot(weight, x)).T
    if x.shape[0] == 1:  # a single narrow row takes a far slower path than two
        return _dot_on_cpu(jnp.tile(x, (2, 1)), weight)[:1]
    return (unsigned_dot if x.dtype == jnp.uint8 else dot)(x, weight)


def joined(tensors: Tensors, names: tuple[str, ...], part: str, dtype: str, axis: int = 0) -> Array:
    """The `part` of several modules, end to end, in `dtype` unless it is int8."""
    pieces = [tensors[f"{name}.{part}"] for name in names]
    return jnp.concatenate([p if p.dtype == jnp.int8 else p.astype(dtype) for p in pieces], axis)


def optional(
    tensors: Tensors, names: tuple[str, ...], part: str, axis: int = 0
) -> nnx.Param | None:
    if f"{names[0]}.{part}" not in tensors:
        return None
    return nnx.Param(joined(tensors, names, part, "float32", axis))


def activate(x: Array, activation: str, gated: bool) -> Array:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = jnp.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * up


def add(residual: Array | None, y: Array) -> Array:
    return y if residual is None else residual + y


class Norm(nnx.Module):
    def __init__(self, tensors: Tensors, arch: Architecture, name: str) -> None:
        self.eps, self.centred = arch.norm_eps, arch.centred_norms
        self.weight = nnx.Param(joined(tensors, (name,), "weight", "float32") + arch.norm_offset)
        self.bias = optional(tensors, (name,), "bias")

    def __call__(self, x: Float[Array, "*rows size"], live: Array) -> Float[Array, "*rows size"]:
        if self.centred:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps) * self.weight[...]
        return x if self.bias is None else x + self.bias[...]


class Linear(nnx.Module):
    """One product for all of `names`. With `split_inputs`, devices hold columns and not rows.

    With an `activation`, two names are a gate and what it multiplies.
    """

    def __init__(
        self,
        tensors: Tensors,
        numerics: Numerics,
        *names: str,
        split_inputs: bool = False,
        activation: str | None = None,
    ) -> None:
        self.numerics, self.split_inputs = numerics, split_inputs
        self.activation, self.gated = activation, len(names) == 2
        self.weight = nnx.Param(joined(tensors, names, "weight", numerics.dtype))
        self.scale = optional(tensors, names, "scale")
        self.bias = optional(tensors, names, "bias")
        # Of each row's steps, where tokens are quantised: their offset is multiplied by these.
        rounds_tokens = numerics.platform == "cpu" and self.scale is not None
        self.sums = nnx.Param(self.weight[...].sum(1, jnp.int32)) if rounds_tokens else None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def __call__(
        self,
        x: Float[Array, "rows in"],
        live: Array,
        *,
        norm: Norm | None = None,
        residual: Array | None = None,
        fine: bool = False,
    ) -> Float[Array, "rows out"]:
        """The norm before the product and the residual after it are here for a kernel to fuse.

        Where inputs are rounded to 8 bits, `fine` gives them 16, at twice the work.
        """
        x = x if norm is None else norm(x, live)
        if self.sums is not None:
            y = self._in_two_terms(x) if fine else self._in_integers(x)
        else:
            dtype, on_cpu = self.numerics.dtype, self.numerics.platform == "cpu"
            # An accelerator widens int8 weights as it reads them.
            y = (_dot_on_cpu if on_cpu else dot)(x.astype(dtype), self.weight[...].astype(dtype))
            if self.split_inputs:
                y = all_reduce_sum(y, dtype)
        y = y if self.scale is None else y * self.scale[...]
        y = y if self.bias is None else y + self.bias[...]
        return add(residual, activate(y, self.activation, self.gated) if self.activation else y)

    def lookup(self, rows: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        found = self.weight[...][rows].astype(jnp.float32)
        return found if self.scale is None else found * self.scale[...][rows, None]

    def _in_integers(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        """A CPU would widen the whole matrix first, so there each token is quantised too."""
        assert self.sums is not None
        # With one scale and integer sums, the number of devices cannot change the result.
        steps, offset, scale = (
            quantize_activations(x, all_reduce_max)
            if self.split_inputs
            else quantize_activations(x)
        )
        if has_vnni():  # the same sums, exactly
            steps, offset = (steps.astype(jnp.int32) + 128).astype(jnp.uint8), offset - 128
        y = _dot_on_cpu(steps, self.weight[...]) + offset * self.sums[...]
        return (all_reduce_sum(y) if self.split_inputs else y) * scale

    def _in_two_terms(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        steps, offset, scale = quantize_activations(x)
        rounded = (steps + offset) * scale
        both = self._in_integers(jnp.concatenate([rounded, x - rounded]))
        return both[: len(x)] + both[len(x) :]


class SplitHeads(nnx.Module):
    """From the fused projection to normed, rotated and scaled queries, keys and values."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch, self.dtype = arch, numerics.dtype
        self.query_norm = Norm(tensors, arch, "query_norm") if arch.qk_norm else None
        self.key_norm = Norm(tensors, arch, "key_norm") if arch.qk_norm else None

    def __call__(
        self, qkv: Array, live: Array, rotation: CosSin | None
    ) -> tuple[Array, Array, Array]:
        """Each is [tokens, heads, size]."""
        arch = self.arch
        heads, kv_heads = heads_per_device(arch, lax.axis_size(AXIS))
        q, k, v = jnp.split(qkv.reshape(len(qkv), -1, arch.head_size), [heads, heads + kv_heads], 1)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q, live), self.key_norm(k, live)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        return (q * arch.query_scale).astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype)
