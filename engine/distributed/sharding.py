"""Tensor parallelism: one mesh axis, and one table of the tensor axes that are sharded along it.

The programs run under `shard_map`, so each device computes on its own shard and every collective
is explicit. Outside `shard_map`, a weight or a KV cache is just the devices' shards concatenated
along axis 0, whichever logical axis was split.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...sampling.shapes import Array, Float
from ..architecture import Architecture, MixerConfig
from ..architecture.specs import Spec
from ..config import Numerics
from ..errors import StartupError, first_line

logger = logging.getLogger(__name__)

AXIS = "model"
SHARDED = PartitionSpec(AXIS)
REPLICATED = PartitionSpec()


class Split(Enum):
    """How an axis is made divisible by the device count."""

    EVENLY = auto()
    REPEATING_HEADS = auto()  # heads are replicated where devices outnumber them
    PADDING = auto()  # with zeros, which add nothing to a sum
    PADDING_TO_TILES = auto()  # to whole tiles of 128, so that the shards join without a shift


# The sharding rules, by the logical axes that layers declare. Other axes are replicated.
# The KV cache follows "kv_heads". Every device holds a shard of every expert, so none is ever idle.
RULES = {
    "heads": Split.EVENLY,
    "kv_heads": Split.REPEATING_HEADS,
    "mlp": Split.PADDING,
    "expert_mlp": Split.PADDING,
    "vocab": Split.PADDING_TO_TILES,
}


def can_shard_over(arch: Architecture, devices: int) -> bool:
    return all(
        heads % devices == 0 and 0 in (kv_heads % devices, devices % kv_heads)
        for heads, kv_heads in {kind.mixer.head_counts for kind in arch.layers}
    )


def _describe_heads(arch: Architecture) -> str:
    counts = dict.fromkeys(kind.mixer.head_counts for kind in arch.layers)
    return ", and elsewhere ".join(f"{heads} heads and {kv} KV heads" for heads, kv in counts)


def choose_mesh(
    arch: Architecture, devices: Sequence[Any], size: int | None, devices_per_host: int
) -> Mesh:
    """A mesh of `size` devices, or by default of as many as the model's heads divide among."""
    possible = [count for count in range(1, len(devices) + 1) if can_shard_over(arch, count)]
    if len(devices) > devices_per_host:  # several hosts, and each must hold a shard
        if len(devices) not in possible or size not in (None, len(devices)):
            raise StartupError(
                f"several hosts must use all {len(devices)} of their devices, and this model "
                f"divides among {', '.join(map(str, possible))}; leave --tensor-parallel-size "
                "unset, on a slice of one of those sizes"
            )
        size = len(devices)
    elif size is None:
        size = possible[-1]
        if size < len(devices):
            logger.warning(
                "Using %d of %d devices: %s do not divide among more",
                *(size, len(devices), _describe_heads(arch)),
            )
    elif size > len(devices):
        raise StartupError(f"--tensor-parallel-size is {size}, but JAX sees {len(devices)} devices")
    elif size not in possible:
        raise StartupError(
            f"{_describe_heads(arch)} do not divide among {size} devices; "
            f"--tensor-parallel-size may be {', '.join(map(str, possible))}"
        )
    return Mesh(np.array(ring_order(devices[:size])), (AXIS,))


def ring_order(devices: Sequence[Any]) -> list[Any]:
    """Order TPU devices so that collectives pass between neighbours. Others keep their order.

    The ring snakes up and down the columns of chips, and comes back along the first row. JAX's
    `create_device_mesh` finds no ring in a grid of 2 x 4, nor in a v5p's 2 x 2.
    """
    if len(devices) <= 2 or devices[0].platform != "tpu":
        return list(devices)
    try:
        coords = np.array([device.coords for device in devices])
        x, y, z = (coords - coords.min(axis=0)).T
        row = z * (y.max() + 1) + np.where(z % 2, y.max() - y, y)  # planes fold into long columns
        column = np.where((row == 0) & (x > 0), 2 * x.max() + 1 - x, x)
        order = np.lexsort((np.where(x % 2, -row, row), column))  # a chip's cores stay together
        if np.abs(coords[order] - coords[np.roll(order, 1)]).sum(axis=1).max() > 1:
            raise ValueError("they are not a whole grid of even width")
    except (AttributeError, ValueError) as error:
        logger.warning(
            "Found no ring through these %d devices, so collectives may be slower: %s",
            *(len(devices), first_line(error)),
        )
        return list(devices)
    return [devices[index] for index in order]


def expert_shapes_per_device(arch: Architecture, devices: int) -> list[tuple[int, int]]:
    """The inputs and outputs of an expert's two products on one device. A dense model has none."""
    if arch.moe is None:
        return []
    hidden, inner = arch.hidden_size, -(-arch.moe.intermediate_size // devices)
    return [(hidden, 2 * inner), (inner, hidden)]


def heads_per_device(mixer: MixerConfig, devices: int) -> tuple[int, int]:
    """The number of query heads and of KV heads that each device holds."""
    heads, kv_heads = mixer.head_counts
    return heads // devices, max(1, kv_heads // devices)


def partition_spec(axes: Sequence[str]) -> PartitionSpec:
    return PartitionSpec(*(AXIS if axis in RULES else None for axis in axes))


def loading_sharding(mesh: Mesh, spec: Spec) -> NamedSharding:
    """The sharding in which a checkpoint tensor is loaded: replicated if it splits unevenly."""
    axes, shape = spec.axes, spec.shape
    even = all(n % mesh.size == 0 for axis, n in zip(axes, shape, strict=True) if axis in RULES)
    return NamedSharding(mesh, partition_spec(axes) if even else REPLICATED)


def make_divisible(tensor: Array, spec: Spec, devices: int, units: Mapping[str, int]) -> Array:
    """Pad or replicate the sharded axes of `tensor` as `RULES` says, so that they split evenly.

    Along a padded axis that `units` names, each device gets a multiple of that many elements.
    """
    for index, axis in enumerate(spec.axes):
        before, size, after = tensor.shape[:index], tensor.shape[index], tensor.shape[index + 1 :]
        rule = RULES.get(axis, Split.EVENLY)
        unit = devices * {Split.PADDING: units.get(axis, 1), Split.PADDING_TO_TILES: 128}.get(
            rule, 0
        )
        if unit and size % unit and devices > 1:
            zeros = jnp.zeros((*before, -size % unit, *after), tensor.dtype)
            tensor = jnp.concatenate([tensor, zeros], axis=index)
        elif rule is Split.REPEATING_HEADS and devices > spec.kv_heads:
            heads = tensor.reshape(*before, spec.kv_heads, -1, *after)
            tensor = heads.repeat(devices // spec.kv_heads, index).reshape(*before, -1, *after)
    return tensor


def host_to_device(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Send each device only its shard. Unlike `device_put`, this does not wait for other hosts."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


# The functions below run inside `shard_map`.


def own_shard(tensor: Array, spec: Spec, units: Mapping[str, int]) -> Array:
    """This device's shard of a replicated tensor. `units` is as for `make_divisible`."""
    devices = lax.axis_size(AXIS)
    tensor = make_divisible(tensor, spec, devices, units)
    for index, axis in enumerate(spec.axes):
        if axis in RULES and (size := tensor.shape[index] // devices):
            tensor = lax.dynamic_slice_in_dim(tensor, lax.axis_index(AXIS) * size, size, index)
    return tensor


def all_reduce_sum(x: Array) -> Array:
    """Sum `x` over the devices, in any order. That is exact for integers, and for a single term."""
    return lax.psum(x, AXIS) if lax.axis_size(AXIS) > 1 else x


def all_reduce_products(y: Float[Array, "rows columns"], numerics: Numerics) -> Array:
    """Sum the devices' terms of a product. They travel in the model's dtype.

    A ring adds each stretch of an array in another order, so a row's sum depends on its place. For
    batch invariance, each device receives all terms of some rows, and adds them in device order.
    """
    if (devices := lax.axis_size(AXIS)) == 1:
        return y
    sent = y.astype(numerics.dtype)
    if not numerics.batch_invariant:
        return lax.psum(sent, AXIS).astype(y.dtype)
    shares = jnp.pad(sent, ((0, -len(y) % devices), (0, 0))).reshape(devices, -1, y.shape[1])
    terms = lax.all_to_all(shares, AXIS, 0, 0).astype(y.dtype)
    return all_gather_rows(functools.reduce(jnp.add, terms).astype(sent.dtype))[: len(y)].astype(
        y.dtype
    )


def all_reduce_max(x: Array) -> Array:
    return lax.pmax(x, AXIS) if lax.axis_size(AXIS) > 1 else x


def shard_rows(x: Array) -> Array:
    """This device's shard of a replicated array: [rows, ...] to [rows / devices, ...]."""
    if (devices := lax.axis_size(AXIS)) == 1:
        return x
    return x.reshape(devices, -1, *x.shape[1:])[lax.axis_index(AXIS)]


def all_gather_rows(x: Array) -> Array:
    """The inverse of `shard_rows`: [rows / devices, ...] to [rows, ...]."""
    return lax.all_gather(x, AXIS, tiled=True) if lax.axis_size(AXIS) > 1 else x


def all_to_all_rows(x: Array) -> Array:
    """Reshard by row: [..., rows, columns / devices] to [..., rows / devices, columns]."""
    if lax.axis_size(AXIS) == 1:
        return x
    return lax.all_to_all(x, AXIS, x.ndim - 2, x.ndim - 1, tiled=True)


def all_gather_columns(x: Array) -> Array:
    """Join the devices' columns: [..., columns / devices] to [..., columns]."""
    return lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True) if lax.axis_size(AXIS) > 1 else x
