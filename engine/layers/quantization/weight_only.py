"""The method of every quantized checkpoint: weights stay as stored, and no activation is rounded.

On loading, each device gets the scales of all groups, and keeps those that its shard needs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....sampling.shapes import Array, Int
from ...architecture.specs import Spec
from ...distributed.sharding import AXIS, RULES, all_to_all_rows
from ...errors import StartupError
from ...kernels.quantized import (
    GROUP_MULTIPLE,
    VALUE_DTYPES,
    QuantizedMatrix,
    WeightFormat,
    dequantize,
    pack_nibbles,
    widen_fp4,
    widen_scales,
)
from ...kernels.tiling import pad_axis
from .method import Part

SMALLEST_ALIGNMENT = 32
_LARGEST_VALUES = {"int8": 127, "fp8": 448, "int4": 7, "fp4": 6}


@dataclass(frozen=True)
class WeightOnly:
    """Its parts are the arrays of a `QuantizedMatrix`.

    With GPTQ's activation order, a group's inputs are scattered. The matrix is then `reordered`:
    its columns are sorted by group, and the part "order" says which input each column takes.
    """

    format: WeightFormat
    reordered: bool = False

    def parts(self, weight: Spec) -> dict[str, Part]:
        form, (*outputs, inputs) = self.format, weight.shape
        packing = 8 // form.bits
        values = weight._replace(shape=(*outputs, inputs // packing))
        by_group = weight._replace(
            axes=(*weight.axes[:-1], "groups"),
            shape=(*outputs, form.groups(inputs)),
            is_large=False,
        )
        parts = {
            "weight": Part(values, VALUE_DTYPES[form.kind], packing),
            "scale": Part(by_group, form.scale_dtype),
        }
        if form.has_zeros:
            parts["zero"] = Part(by_group, "int8")
        if self.reordered:
            parts["order"] = Part(Spec(("columns",), (inputs,)), "int32")
        return parts

    def quantize(self, weight: Array) -> dict[str, Array]:
        """Round to nearest. This serves random weights, in benchmarks and self-tests."""
        form, inputs = self.format, weight.shape[-1]
        size = form.group_size or inputs
        groups = pad_axis(weight.astype(jnp.float32), -1, size)
        groups = groups.reshape(*weight.shape[:-1], -1, size)
        scales = jnp.maximum(jnp.abs(groups).max(axis=-1) / _LARGEST_VALUES[form.kind], 1e-4)
        if form.scale_dtype == "uint8":
            scales = jnp.ceil(jnp.log2(scales)) + 127
        scales = scales.astype(form.scale_dtype)
        steps = (groups / widen_scales(scales)[..., None]).reshape(*weight.shape[:-1], -1)
        parts = {"weight": _encode(steps[..., :inputs], form), "scale": scales}
        if form.has_zeros:
            parts["zero"] = jnp.full(scales.shape, form.default_zero, jnp.int8)
        if self.reordered:
            parts["order"] = jnp.arange(inputs, dtype=jnp.int32)
        return parts

    def alignment(self, inputs: int, devices: int) -> int:
        """Whole groups if that adds under 3% of padding, or else the largest share that does."""
        unit = math.lcm(self.format.group_size or 1, SMALLEST_ALIGNMENT)
        while unit % (2 * SMALLEST_ALIGNMENT) == 0 and -inputs % (unit * devices) > 0.03 * inputs:
            unit //= 2
        return unit

    def bind(self, shards: dict[str, Array], weight: Spec) -> dict[str, Any]:
        split = weight.axes[-1] in RULES and lax.axis_size(AXIS) > 1
        return {"weight": QuantizedShard(self._matrix(shards), split, shards.get("order"))}

    def widen(self, parts: dict[str, Any]) -> np.ndarray:
        """The whole matrix in float32, on the host."""
        widened = np.asarray(dequantize(self._matrix(parts)))
        return widened[..., np.argsort(parts["order"])] if self.reordered else widened

    def _matrix(self, parts: dict[str, Any]) -> QuantizedMatrix:
        return QuantizedMatrix(parts["weight"], parts["scale"], parts.get("zero"), self.format)


def _encode(steps: Array, form: WeightFormat) -> Array:
    steps = jnp.clip(steps, -_LARGEST_VALUES[form.kind], _LARGEST_VALUES[form.kind])
    if form.kind == "fp4":
        levels = widen_fp4(jnp.arange(8))
        magnitudes = (jnp.abs(steps)[..., None] > (levels[1:] + levels[:-1]) / 2).sum(axis=-1)
        steps = magnitudes + 8 * (steps < 0)
    elif form.kind != "fp8":
        steps = jnp.round(steps) + form.default_zero
    values = steps.astype(VALUE_DTYPES[form.kind])
    return values if form.bits == 8 else pack_nibbles(values)


@dataclass(frozen=True)
class QuantizedShard:
    """One device's values. If the inputs are `split`, the scales and zeros are still of them all.

    It is no array, so a layer that forgets the scales fails instead of computing nonsense.
    """

    matrix: QuantizedMatrix
    split: bool
    order: Int[Array, "all_inputs"] | None

    def local(self) -> QuantizedMatrix:
        """This device's matrix, with the scales of its own inputs."""
        matrix, size = self.matrix, self.matrix.format.group_size
        if not self.split or size is None:
            return matrix
        inputs, form = matrix.inputs, format_of_shard(matrix.format, matrix.inputs)
        starts = lax.axis_index(AXIS) * inputs + jnp.arange(0, inputs, form.group_size or inputs)
        return _with_groups(matrix, starts // size, form)

    def by_output(self) -> QuantizedMatrix:
        """Reshard a matrix that is `split`, so that this device has some outputs' every input."""
        matrix, devices = self.matrix, lax.axis_size(AXIS)

        def own_rows(x: Array) -> Array:
            shards = pad_axis(x, -2, devices).reshape(*x.shape[:-2], devices, -1, x.shape[-1])
            return shards[..., lax.axis_index(AXIS), :, :]

        scales, zeros = jax.tree.map(own_rows, (matrix.scales, matrix.zeros))
        values = lax.bitcast_convert_type(matrix.values, jnp.uint8)  # XLA widens FP8 to send it
        values = all_to_all_rows(pad_axis(values, -2, devices))
        values = lax.bitcast_convert_type(values, matrix.values.dtype)
        matrix = QuantizedMatrix(values, scales, zeros, matrix.format)
        groups = jnp.arange(matrix.format.groups(matrix.inputs))
        return _with_groups(matrix, groups, matrix.format)

    def local_order(self) -> Int[Array, "inputs"]:
        """The input that each of this device's columns takes. Padding stays where it is."""
        assert self.order is not None
        if not self.split:
            return self.order
        padded = jnp.arange(self.matrix.inputs * lax.axis_size(AXIS), dtype=jnp.int32)
        padded = padded.at[: len(self.order)].set(self.order)
        return padded.reshape(-1, self.matrix.inputs)[lax.axis_index(AXIS)]


def format_of_shard(form: WeightFormat, inputs: int) -> WeightFormat:
    """The format of a device's `inputs`. Groups that its edges would cut become smaller ones."""
    size = math.gcd(form.group_size or inputs, inputs)
    if size < inputs and size % GROUP_MULTIPLE:
        raise StartupError(
            f"weights quantised in groups of {form.group_size} cannot be split into shards of "
            f"{inputs} inputs; lower --tensor-parallel-size"
        )
    return replace(form, group_size=size if size < inputs else None)


def _with_groups(matrix: QuantizedMatrix, groups: Array, form: WeightFormat) -> QuantizedMatrix:
    """Select these groups' scales. Padding takes the last group's, and meets only zero inputs."""
    scales, zeros = jax.tree.map(
        lambda x: jnp.take(x, groups, axis=-1, mode="clip"), (matrix.scales, matrix.zeros)
    )
    return QuantizedMatrix(matrix.values, scales, zeros, form)


def join_outputs(matrices: list[QuantizedMatrix]) -> QuantizedMatrix:
    """Fuse matrices of one format."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-2), *matrices)
