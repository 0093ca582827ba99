"""Times both sides of each choice that was made for TPUs without one to measure it on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from ...architecture.state import PagedState
from ...attention.backend import AttentionMetadata
from ...distributed.sharding import AXIS, REPLICATED, all_reduce_sum, ring_order
from ...kernels.tpu import grouped_matmul
from ..bench.ceilings import median_seconds
from .finding import FAILED, describe_error

if TYPE_CHECKING:
    from ...attention.tpu import TpuAttention

DTYPE = "bfloat16"


@dataclass(frozen=True)
class Sizes:
    """One device's share of Llama 3.3 70B on eight chips, and of Qwen3-30B-A3B on four."""

    heads: tuple[int, int, int] = (8, 1, 128)  # query heads, KV heads and their size
    page_size: int = 64
    max_model_len: int = 32768
    contexts: tuple[int, ...] = (500, 4000, 16000)
    decode_rows: int = 64
    prefill_tokens: int = 2048
    hidden_size: int = 8192
    expert_weights: tuple[int, int, int] = (128, 2048, 384)
    experts_per_token: int = 8
    chained: int = 64  # calls in one program, so that its dispatch does not count
    repeats: int = 5

    @property
    def state(self) -> PagedState:
        heads, kv_heads, head_size = self.heads
        return PagedState(heads=heads, kv_heads=kv_heads, head_size=head_size)


def comparisons() -> Iterator[str]:
    """One line for each choice and shape, with the default side first. Only a TPU has any."""
    if jax.default_backend() == "tpu":
        yield from compare(Sizes())


def compare(sizes: Sizes) -> Iterator[str]:
    from ...attention.tpu import TpuAttention  # Pallas is slow to import

    chosen = TpuAttention(sizes.page_size)
    writes = {"kernel": chosen, "scatter": replace(chosen, write_kernel=False)}
    blocks = {"tuned": chosen, "small": replace(chosen, tuned_blocks=False)}
    products = {
        "tiled": grouped_matmul.ragged_dot,
        "untiled": partial(lax.ragged_dot, preferred_element_type=jnp.float32),
    }
    devices = jax.local_devices()
    orders = {"ring": ring_order(devices), "by id": devices}
    for rows, new in (sizes.decode_rows, 1), (1, sizes.prefill_tokens):
        step, tokens = f"{rows} x {new} tokens", rows * new
        yield _line(f"cache write, {step}", writes, partial(_time_write, sizes, rows, new))
        for cached in sizes.contexts:
            time = partial(_time_attention, sizes, rows, new, cached)
            yield _line(f"attention blocks, {step} after {cached}", blocks, time)
        yield _line(f"experts, {step}", products, partial(_time_experts, sizes, tokens))
        if len(devices) > 2:
            time = partial(_time_all_reduce, sizes, tokens)
            yield _line(f"all-reduce on {len(devices)} devices, {step}", orders, time)


def _line(choice: str, sides: Mapping[str, Any], seconds: Callable[[Any], float]) -> str:
    def result(side: Any) -> str:
        try:
            return f"{seconds(side) * 1e6:.1f} us"
        except Exception as error:  # one broken side must not hide the other
            return f"{FAILED} ({describe_error(error, 200)})"

    return f"{choice}: " + ", ".join(f"{name} {result(side)}" for name, side in sides.items())


def _seconds_each(sizes: Sizes, call: Callable[..., Any], state: Any, *constants: Any) -> float:
    """Time `state = call(state, *constants)`. The state is donated, as the engine's cache is."""

    @partial(jax.jit, donate_argnums=0)
    def chain(state: Any, *constants: Any) -> Any:
        return lax.fori_loop(0, sizes.chained, lambda _, state: call(state, *constants), state)

    def run() -> Any:
        nonlocal state
        state = chain(state, *constants)
        return state

    return median_seconds(run, sizes.repeats) / sizes.chained


def _random(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, DTYPE)


def _step(
    backend: "TpuAttention", sizes: Sizes, rows: int, new: int, cached: int
) -> tuple[jax.Array, jax.Array, Any]:
    """The cache, the keys and the plan for `rows` rows of `new` tokens after `cached` ones.

    Several rows have that many on average, so that no size of block happens to suit them all.
    """
    histories = cached * (2 * np.arange(rows) + 1) // rows
    state, used = sizes.state, -(-(histories[-1] + new) // sizes.page_size)
    table = np.zeros((rows, sizes.max_model_len // sizes.page_size), np.int32)
    table[:, :used] = 1 + np.random.default_rng(0).permutation(rows * used).reshape(rows, used)
    positions = histories[:, None] + np.arange(new)
    fields = {
        "positions": positions.ravel(),
        "write_pages": np.take_along_axis(table, positions // sizes.page_size, axis=1).ravel(),
        "row_count": rows,
        "decode_count": rows * (new == 1),
        "query_starts": np.arange(rows + 1) * new,
        "context_lengths": histories + new,
        "slots": np.arange(rows),
        "page_table": table,
    }
    batch = AttentionMetadata(**{name: jnp.asarray(x, jnp.int32) for name, x in fields.items()})
    cache = backend.cache_shape(1 + rows * used, state, DTYPE)
    plan = jax.jit(lambda batch: backend.plan(batch, state, DTYPE))(batch)
    return _random(*cache.shape), _random(rows * new, state.kv_heads, state.head_size), plan


def _time_write(sizes: Sizes, rows: int, new: int, backend: "TpuAttention") -> float:
    def write(cache: jax.Array, keys: jax.Array, plan: Any) -> jax.Array:
        return backend.write(cache, keys, keys, plan, sizes.state)[0]

    return _seconds_each(sizes, write, *_step(backend, sizes, rows, new, sizes.contexts[0]))


def _time_attention(
    sizes: Sizes, rows: int, new: int, cached: int, backend: "TpuAttention"
) -> float:
    def attend(state: Any, keys: jax.Array, plan: Any) -> Any:
        queries, cache = state
        cache, plan = backend.write(cache, keys, keys, plan, sizes.state)
        return backend.attend(cache, queries, None, plan, sizes.state), cache

    backend = replace(backend, write_kernel=False)  # so that a fault there costs only its own line
    cache, keys, plan = _step(backend, sizes, rows, new, cached)
    queries = _random(rows * new, sizes.heads[0], sizes.heads[2])
    return _seconds_each(sizes, attend, (queries, cache), keys, plan)


def _time_experts(sizes: Sizes, tokens: int, ragged_dot: Callable[..., jax.Array]) -> float:
    def multiply(x: jax.Array, weight: jax.Array, groups: jax.Array) -> jax.Array:
        # Each product feeds the next, or XLA would compute it once.
        return x.at[0, 0].set(jnp.tanh(ragged_dot(x, weight, groups).sum()).astype(DTYPE))

    (experts, inputs, _), rows = sizes.expert_weights, tokens * sizes.experts_per_token
    groups = np.random.default_rng(0).multinomial(rows, [1 / experts] * experts)
    constants = _random(*sizes.expert_weights), jnp.asarray(groups, jnp.int32)
    return _seconds_each(sizes, multiply, _random(rows, inputs), *constants)


def _time_all_reduce(sizes: Sizes, tokens: int, devices: list[Any]) -> float:
    mesh = Mesh(np.array(devices), (AXIS,))
    mean = jax.shard_map(
        lambda x: all_reduce_sum(x) / len(devices),
        mesh=mesh,
        in_specs=REPLICATED,
        out_specs=REPLICATED,
        check_vma=False,
    )
    x = jax.device_put(_random(tokens, sizes.hidden_size), NamedSharding(mesh, REPLICATED))
    return _seconds_each(sizes, mean, x)
