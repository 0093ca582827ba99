"""The stages before and after the recurrence, in plain XLA with no loop, for accelerators."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ....sampling.shapes import Array, Float, Int
from ..cache import RecurrentCache, RecurrentMetadata
from .backend import DeltaShape, DeltaWeights

CHUNK = 64  # a prefill row advances by this many tokens at a time
# A stronger decay leaves nothing of a float32 state either. It would only cost precision, since a
# chunk subtracts running sums of these logarithms.
LOWEST_LOG_DECAY = -30.0


class Inputs(NamedTuple):
    """The recurrence's inputs. Keys, values and betas are always finite.

    A chunk's products multiply later tokens by zero, which would not hide a NaN in them. So a
    token that has one passes it on through its `log_decays`, whose running sum only goes forwards.
    """

    queries: Float[Array, "tokens key_heads key_size"]
    keys: Float[Array, "tokens key_heads key_size"]
    values: Float[Array, "tokens value_heads columns"]  # padded with zeros
    betas: Float[Array, "tokens value_heads"]
    log_decays: Float[Array, "tokens value_heads"]


class History(NamedTuple):
    """Locates the convolution's earlier inputs: in this step, or else in the row's old window."""

    rows: Int[Array, "tokens"]
    offsets: Int[Array, "tokens"]  # of each token within its row
    windows: Float[Array, "rows taps-1 channels"]


def read_history(cache: RecurrentCache) -> History:
    batch, token = cache.batch, jnp.arange(len(cache.batch.write_entries))
    entries = batch.read_entries[: len(token)]  # a step has no more rows than tokens
    rows = (batch.query_starts[1 : len(entries)] <= token[:, None]).sum(axis=1)
    windows = jnp.where((entries != 0)[:, None, None], cache.arrays[0][entries], 0)
    return History(rows, token - batch.query_starts[rows], windows)


def prepare(
    qkvz: Array,
    ba: Array,
    weights: DeltaWeights,
    history: History,
    shape: DeltaShape,
    invariant: bool,
) -> Inputs:
    convolve = _convolve_in_order if invariant else _convolve
    mixed = jax.nn.silu(convolve(qkvz[:, : shape.channels], weights.convolution, history))
    width = shape.key_heads * shape.key_size
    queries, keys, values = jnp.split(mixed, [width, 2 * width], axis=1)
    queries, keys = (_unit(x.reshape(len(x), shape.key_heads, -1)) for x in (queries, keys))
    values = values.reshape(len(values), shape.value_heads, -1)
    values = jnp.pad(values, ((0, 0), (0, 0), (0, shape.columns - shape.value_size)))
    b, a = jnp.split(ba, 2, axis=1)
    betas = jax.nn.sigmoid(b)
    log_decays = -jnp.exp(weights.log_rate) * jax.nn.softplus(a + weights.time_bias)

    sound = jnp.isfinite(keys).all(axis=2).repeat(shape.value_heads // shape.key_heads, axis=1)
    sound &= jnp.isfinite(values).all(axis=2) & jnp.isfinite(betas) & ~jnp.isnan(log_decays)
    keys, values, betas = (jnp.where(jnp.isfinite(x), x, 0) for x in (keys, values, betas))
    log_decays = jnp.where(sound, jnp.maximum(log_decays, LOWEST_LOG_DECAY), jnp.nan)
    return Inputs(queries * shape.key_size**-0.5, keys, values, betas, log_decays)


def gated_norm(
    x: Float[Array, "tokens value_heads columns"],
    qkvz: Array,
    weights: DeltaWeights,
    batch: RecurrentMetadata,
) -> Float[Array, "tokens value_heads*value_size"]:
    """Padding tokens get zeros, whatever `x` holds for them."""
    x = x[..., : len(weights.norm)]
    x = x * lax.rsqrt(jnp.square(x).mean(axis=2, keepdims=True) + weights.eps) * weights.norm
    x = x.reshape(len(x), -1)
    real = jnp.arange(len(x)) < batch.query_starts[batch.row_count]
    return jnp.where(real[:, None], x * jax.nn.silu(qkvz[:, -x.shape[1] :]), 0)


def _convolve(
    x: Float[Array, "tokens channels"], taps: Float[Array, "taps channels"], history: History
) -> Float[Array, "tokens channels"]:
    length, offsets = len(taps) - 1, history.offsets[:, None]
    # What a row's old window adds to each of its first tokens, as [rows, length, channels].
    carried = jnp.stack(
        [(history.windows[:, n:] * taps[: length - n]).sum(axis=1) for n in range(length)], axis=1
    )
    total = carried[history.rows, jnp.minimum(history.offsets, length - 1)]
    total = jnp.where(offsets < length, total, 0)
    for back in range(length + 1):
        earlier = jnp.pad(x, ((back, 0), (0, 0)))[: len(x)]
        total += jnp.where(offsets >= back, earlier, 0) * taps[length - back]
    return total


def _convolve_in_order(
    x: Float[Array, "tokens channels"], taps: Float[Array, "taps channels"], history: History
) -> Float[Array, "tokens channels"]:
    """As `_convolve`, but a token's terms are added in one order, wherever its chunk starts."""
    length, offsets, total = len(taps) - 1, history.offsets, x * taps[-1]
    for back in range(1, length + 1):
        in_step = jnp.pad(x, ((back, 0), (0, 0)))[: len(x)]
        kept = history.windows[history.rows, jnp.minimum(length + offsets - back, length - 1)]
        total += jnp.where(offsets[:, None] >= back, in_step, kept) * taps[length - back]
    return total


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)
