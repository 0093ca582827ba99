"""DeepSeek's multi-head latent attention (MLA), as a mixer.

The cache holds one latent and one rotary key for each token, and every device holds all of it. Each
head's keys and values are linear in the latent, and are never computed: the key matrix is absorbed
into the queries, and the value matrix is applied after attention. Prefill takes this form too, so
that a token's result does not depend on how it was scheduled.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jax import lax

from ...sampling.shapes import Array, Float
from ..architecture import Architecture, RotaryConfig
from ..architecture.specs import Specs, matrix, small
from ..architecture.state import PagedState
from ..attention.cache import PagedCache
from ..config import Numerics
from ..distributed.sharding import AXIS
from ..kernels.cpu.heads import split_heads
from ..kernels.cpu.linear import linear, pack
from ..kernels.cpu.rowwise import NormWeights
from ..kernels.matmul import precision_for
from .linear import dense_weight, make_linear
from .linear.lora import FactorPair, LowRank, Projections
from .norm import Norm, make_norm
from .params import Tensors
from .quantization.weight_only import QuantizedShard
from .rotary import apply_rotary
from .step import StepInputs

INNER_NORM_EPS = 1e-6  # transformers gives the two norms here this, and not the config's value


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    heads: int
    latent_size: int
    query_rank: int | None  # queries pass through a normed projection of this size, if any
    nope_size: int  # the leading columns of a query head, which are not rotated
    value_size: int
    query_scale: float
    rotary: RotaryConfig
    interleaved: bool = False  # the checkpoint has each rotary pair in neighbouring columns
    bias: bool = False  # of `query_down`, `latent` and `out`

    @property
    def rope_size(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, 1

    def state(self, devices: int) -> PagedState:
        return PagedState(
            heads=self.heads // devices,
            kv_heads=1,
            head_size=self.latent_size + self.rope_size,
            latent_size=self.latent_size,
        )

    def specs(self, arch: Architecture) -> Specs:
        hidden, latent, rank = arch.hidden_size, self.latent_size, self.query_rank
        queries, values = (
            (self.heads, self.nope_size + self.rope_size),
            (self.heads, self.value_size),
        )
        if rank is None:
            specs = matrix("query", heads=queries, hidden=hidden)
        else:
            specs = matrix("query_down", rank=rank, hidden=hidden, biased=self.bias)
            specs |= small("query_norm", rank=rank) | matrix("query_up", heads=queries, rank=rank)
        specs |= matrix("latent", latent=latent + self.rope_size, hidden=hidden, biased=self.bias)
        specs |= small("latent_norm", latent=latent)
        specs |= matrix("key_up", heads=(self.heads, self.nope_size), latent=latent)
        specs |= matrix("value_up", heads=values, latent=latent)
        return specs | matrix("out", hidden=hidden, heads=values, biased=self.bias)

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "LatentAttention":
        return LatentAttention(tensors, arch, self, numerics)

    def temporaries(self, arch: Architecture, devices: int) -> int:
        # The absorbed queries in float32 and in a narrower copy, and what attention returns.
        per_head = 10 * (self.latent_size + self.rope_size) + 4 * self.nope_size
        return self.heads // devices * per_head

    def narrowed(self) -> Self:
        rank = self.query_rank and 48
        return replace(self, heads=2, latent_size=64, query_rank=rank, nope_size=24, value_size=16)


@dataclass(frozen=True)
class _ByHead(Projections):
    """An adapter's factors, cut by head and perhaps transposed, as the matrix itself is."""

    heads: int
    transposed: bool

    def factors(self, tensors: Tensors) -> list[FactorPair]:
        ((a, b),) = super().factors(tensors)
        a, b = jnp.broadcast_to(a, (self.heads, *a.shape)), b.reshape(self.heads, -1, len(a))
        return [(b.mT, a.mT) if self.transposed else (a, b)]


def _by_head(x: Float[Array, "tokens heads inputs"], weight: Array, inputs_axis: int = 1) -> Array:
    axes = ((2,), (inputs_axis,)), ((1,), (0,))
    return lax.dot_general(x, weight, axes, precision_for(x), jnp.float32).swapaxes(0, 1)


class HeadMatrices(nnx.Module):
    """One matrix for each head."""

    def __init__(
        self, weight: Float[Array, "heads outputs inputs"], lora: LowRank | None = None
    ) -> None:
        self.weight, self.lora = nnx.Param(weight), nnx.data(lora)

    def __call__(
        self, x: Float[Array, "tokens heads inputs"], num_valid: Array
    ) -> Float[Array, "tokens heads outputs"]:
        y = _by_head(x.astype(self.weight.dtype), self.weight[...], inputs_axis=2)
        return y if self.lora is None else self.lora(x, y, num_valid, product=_by_head)


class NativeHeadMatrices(nnx.Module):
    """The same on the CPU's kernel for experts. Each token chooses every head."""

    def __init__(
        self, weight: Float[Array, "heads outputs inputs"], lora: LowRank | None = None
    ) -> None:
        self.outputs, self.matrix = weight.shape[1], nnx.data(pack(weight))
        self.lora = nnx.data(lora)

    def __call__(
        self, x: Float[Array, "tokens heads inputs"], num_valid: Array
    ) -> Float[Array, "tokens heads outputs"]:
        heads = lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)
        y = linear(x, num_valid, self.matrix, self.outputs, experts=heads)
        return y if self.lora is None else self.lora(x, y, num_valid, experts=heads)


class LatentAttention(nnx.Module):
    def __init__(
        self,
        tensors: Tensors,
        arch: Architecture,
        config: LatentAttentionConfig,
        numerics: Numerics,
    ) -> None:
        self.config, self.numerics = config, numerics
        self.heads, has_rank = config.heads // lax.axis_size(AXIS), config.query_rank is not None

        def norm(name: str) -> Norm:
            return make_norm(tensors, arch, numerics, name, eps=INNER_NORM_EPS)

        def by_head(name: str) -> Array:
            """A quantized matrix is widened, since scales by output do not survive a transpose."""
            weight = dense_weight(tensors, name).reshape(self.heads, -1, config.latent_size)
            if numerics.native and isinstance(tensors[f"{name}.weight"], QuantizedShard):
                return weight  # the CPU kernels do not round a value times its scale
            return weight.astype(numerics.weight_dtype)

        def lora(name: str, transposed: bool = False) -> LowRank | None:
            return LowRank.empty(tensors, numerics, _ByHead((name,), self.heads, transposed))

        if config.bias and not has_rank:  # projections that are fused must all have a bias
            outputs = self.heads * (config.nope_size + config.rope_size)
            tensors = {**tensors, "query.bias": jnp.zeros(outputs)}
        self.down = make_linear(tensors, numerics, "query_down" if has_rank else "query", "latent")
        self.query_norm = norm("query_norm") if has_rank else None
        self.query_up = make_linear(tensors, numerics, "query_up") if has_rank else None
        self.latent_norm = norm("latent_norm")
        matrices = NativeHeadMatrices if numerics.native else HeadMatrices
        self.absorb_keys = matrices(by_head("key_up").swapaxes(1, 2), lora("key_up", True))
        self.value_up = matrices(by_head("value_up"), lora("value_up"))
        self.out = make_linear(tensors, numerics, "out", split_inputs=True)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: PagedCache,
        step: StepInputs,
        *,
        norm: Norm | None,
        residual: Array | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], PagedCache]:
        config, num_valid = self.config, step.num_valid
        dtype = "float32" if self.numerics.native else self.numerics.dtype
        projected = self.down(x, num_valid, norm=norm)
        end = projected.shape[1] - config.rope_size
        q, latent, k_rope = jnp.split(projected, [end - config.latent_size, end], axis=1)
        if self.query_up is not None:
            q = self.query_up(q, num_valid, norm=self.query_norm)
        q_nope, q_rope = jnp.split(q.reshape(len(x), self.heads, -1), [config.nope_size], axis=2)
        rotated = self._rotate(jnp.concatenate([q_rope, k_rope[:, None]], axis=1), step)

        queries = jnp.concatenate([self.absorb_keys(q_nope, num_valid), rotated[:, :-1]], axis=2)
        keys = jnp.concatenate([self.latent_norm(latent, num_valid), rotated[:, -1]], axis=1)
        cache = cache.write(keys[:, None].astype(dtype), None)
        latents, cache = cache.attend((queries * config.query_scale).astype(dtype))
        values = self.value_up(latents, num_valid).reshape(len(x), -1)
        return self.out(values, num_valid, residual=residual), cache

    def _rotate(self, x: Float[Array, "tokens heads rope_size"], step: StepInputs) -> Array:
        assert step.cos_sin is not None
        if not self.numerics.native:
            return apply_rotary(x, step.cos_sin)
        flat, all_queries = x.reshape(len(x), -1), (x.shape[1], 0, x.shape[2])
        no_norms = [NormWeights()] * 3
        return split_heads(flat, step.num_valid, all_queries, no_norms, step.cos_sin, 1)[0]
