"""Reads weights from arrays in memory, which have the names and shapes of a checkpoint's tensors.

An array on an accelerator is read in place if it is sharded as the loader wants it. Otherwise it is
resharded or cut on the devices, by a small program that JAX compiles once for each shape.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ...sampling.shapes import Array
from ..architecture import Architecture
from ..architecture.specs import Spec
from ..distributed.sharding import REPLICATED, SHARDED, loading_sharding
from ..errors import StartupError, first_line, nearest
from ..models.family import Family
from .locate import Location
from .safetensors import SafetensorsReader
from .tensor_files import StoredTensor

# The host can cut these devices' arrays where they lie, and so needs no program for it.
HOST_PLATFORMS = ("cpu",)


class Rearranged(NamedTuple):
    """Stands for `change(array)`, which is computed only when it is read, to spare memory."""

    array: Any
    change: Callable[[Any], Any]


@dataclass(frozen=True)
class _GivenTensor(StoredTensor):
    source: Rearranged

    @property
    def array(self) -> Any:
        return self.source.change(self.source.array)

    @property
    def is_on_host(self) -> bool:
        array = self.source.array
        return isinstance(array, np.ndarray) or (
            array.is_fully_addressable and next(iter(array.devices())).platform in HOST_PLATFORMS
        )

    def equals(self, other: StoredTensor) -> bool:
        assert isinstance(other, _GivenTensor)
        if self.source.array is other.source.array and self.source.change is other.source.change:
            return True
        if self.is_on_host or other.is_on_host:
            return super().equals(other)
        return bool(jnp.array_equal(self.array, other.array))

    def mapped(self) -> np.ndarray:
        if isinstance(array := self.array, np.ndarray) or array.is_fully_replicated:
            return np.asarray(array)
        whole = np.empty(self.shape, array.dtype)  # `asarray` would leave a copy on the array
        for shard in array.addressable_shards:
            whole[shard.index] = shard.data
        return whole


class ArrayReader(SafetensorsReader):
    """Unlike a checkpoint's, a name that the model has no use for is an error: it may be a typo."""

    def __init__(
        self, arrays: Mapping[str, Any], family: Family, arch: Architecture, mesh: Mesh
    ) -> None:
        self._mesh = mesh
        super().__init__([_given(*item) for item in arrays.items()], family, arch)

    def _report_unused(self, names: list[str]) -> None:
        raise StartupError(f"the model has no tensor {self._stored[names[0]].name}")

    def _floats(self, name: str) -> StoredTensor:
        if name not in self._stored:
            unused = [self._stored[each].name for each in self._unused]
            hint = f"; of the names given, {nearest(name, unused)}" if unused else ""
            raise StartupError(f"the tensor {name} is missing, and an update must be whole{hint}")
        return super()._floats(name)

    def _load(self, location: Location, spec: Spec) -> Any:
        given: list[Any] = [self._stored[name] for name in location.names]
        mesh, target = self._mesh, loading_sharding(self._mesh, spec)
        indexes = [
            None if isinstance(part, slice) and part == slice(None) else np.arange(size)[part]
            for part, size in zip(location.part, location.viewed_shape, strict=True)
        ]
        is_cut = location.transposed or any(each is not None for each in indexes)
        is_on_host = all(each.is_on_host for each in given)
        if len(given) == 1 and given[0].shape == spec.shape and not is_cut:
            if isinstance(array := given[0].array, np.ndarray):
                return array
            if not is_on_host or array.sharding.is_equivalent_to(target, array.ndim):
                return _move_to(array, target)
        if is_on_host:
            return super()._load(location, spec)
        arrays = [
            _move_to(
                each.array,
                NamedSharding(mesh, REPLICATED if each.shape[0] % mesh.size else SHARDED),
            )
            for each in given
        ]
        cut = _cut(location.shape, location.transposed, spec.shape, target)
        return cut(arrays, indexes).block_until_ready()


def _given(name: Any, array: Any) -> _GivenTensor:
    if not isinstance(name, str):
        raise StartupError(f"tensors must be named by strings, not by {name!r}")
    if isinstance(array, Rearranged):
        result = jax.eval_shape(array.change, array.array)
        return _GivenTensor(name, result.dtype.name, result.shape, array)
    if not isinstance(array, np.ndarray | jax.Array):
        if not hasattr(array, "__dlpack__"):
            raise StartupError(f"the tensor {name} is a {type(array).__name__}, not an array")
        try:
            # torch does not export a tensor that requires gradients.
            array = jnp.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        except Exception as error:  # each library raises its own type
            raise StartupError(f"cannot read the tensor {name}: {first_line(error)}") from None
    if isinstance(array, jax.Array) and array.is_deleted():
        raise StartupError(f"the tensor {name} has been deleted, or donated to a program")
    return _GivenTensor(name, array.dtype.name, tuple(array.shape), Rearranged(array, _unchanged))


def _unchanged(array: Any) -> Any:
    return array


def _move_to(array: Any, target: NamedSharding) -> Array:
    source = getattr(array, "sharding", None)
    if isinstance(source, NamedSharding):
        # From other devices, `device_put` would go through the host, and leave a copy there.
        if source.device_set != target.device_set:
            if not source.is_fully_replicated:
                array = _reshard(NamedSharding(source.mesh, REPLICATED))(array)
            return _move_to(array.addressable_data(0), target)
        # On the same devices in the same order, `device_put` would reshard through the host.
        is_same_order = _devices_of(source) == _devices_of(target)
        if is_same_order and not source.is_equivalent_to(target, array.ndim):
            return _reshard(target)(array)
    return jax.device_put(array, target)


def _devices_of(sharding: Any) -> list[Any]:
    return list(sharding.mesh.devices.flat)


@functools.cache
def _reshard(target: NamedSharding) -> Any:
    return jax.jit(_unchanged, out_shardings=target)


@functools.cache
def _cut(
    stored: tuple[int, ...], transposed: bool, shape: tuple[int, ...], target: NamedSharding
) -> Any:
    """Does on the devices what `SafetensorsReader._load` does on the host."""

    def cut(arrays: list[Array], indexes: list[Array | None]) -> Array:
        x = jnp.stack([array.reshape(stored) for array in arrays])
        x = x.swapaxes(-1, -2) if transposed else x
        for axis, index in enumerate(indexes, 1):
            x = x if index is None else x.take(index, axis, mode="clip")
        return x.reshape(shape)

    return jax.jit(cut, out_shardings=target)
