"""The one form into which every quantized checkpoint is read, and what its numbers mean.

A weight is `(value - zero) * scale`. Each output has a scale, and perhaps a zero point, for each
group of neighbouring inputs. Each platform's kernel repacks this form once, on loading.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...sampling.shapes import Array, Float, Int
from .tiling import pad_axis

Kind = Literal["int8", "fp8", "int4", "fp4"]

# The 4-bit kinds hold two values in a byte, the low nibble first. int4 is unsigned; fp4 is E2M1.
VALUE_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": "uint8", "fp4": "uint8"}
SCALE_DTYPES = "float32", "float16", "bfloat16", "uint8"  # a uint8 is E8M0: 2 ** (scale - 127)
GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class WeightFormat:
    kind: Kind
    group_size: int | None = None  # the last group may be short; None is one group for all inputs
    scale_dtype: str = "float32"
    has_zeros: bool = False

    def __post_init__(self) -> None:
        if self.kind not in VALUE_DTYPES or self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"{self.kind} weights with {self.scale_dtype} scales are unsupported")
        if self.group_size is not None and (
            self.group_size < 1 or self.group_size % GROUP_MULTIPLE
        ):
            raise ValueError(
                f"a group size must be a multiple of {GROUP_MULTIPLE}, got {self.group_size}"
            )
        if self.has_zeros and self.kind not in ("int8", "int4"):
            raise ValueError(f"{self.kind} weights with zero points are unsupported")

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "fp4") else 8

    @property
    def default_zero(self) -> int:
        """The zero point of a matrix that stores none."""
        return 8 if self.kind == "int4" else 0

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedMatrix:
    values: Int[Array, "*experts outputs bytes"]
    scales: Float[Array, "*experts outputs groups"]
    zeros: Int[Array, "*experts outputs groups"] | None  # int8, in the units of the values
    format: WeightFormat = field(metadata={"static": True})

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * 8 // self.format.bits

    def __getitem__(self, index: Any) -> Self:
        """Select experts or outputs."""
        return jax.tree.map(lambda array: array[index], self)


def dequantize(matrix: QuantizedMatrix) -> Float[Array, "*experts outputs inputs"]:
    """Widen the whole matrix to float32, in plain XLA."""
    form, inputs = matrix.format, matrix.inputs

    def for_each_input(by_group: Array) -> Array:
        return jnp.repeat(by_group, form.group_size or inputs, axis=-1)[..., :inputs]

    zeros = form.default_zero if matrix.zeros is None else for_each_input(matrix.zeros)
    codes = unpack_nibbles(matrix.values) if form.bits == 4 else matrix.values
    values = widen_fp4(codes) if form.kind == "fp4" else codes.astype(jnp.float32)
    return (values - zeros) * for_each_input(widen_scales(matrix.scales))


def unpack_nibbles(packed: Int[Array, "*rows bytes"]) -> Int[Array, "*rows values"]:
    nibbles = packed[..., None] >> np.array([0, 4], np.uint8) & 15
    return nibbles.reshape(*packed.shape[:-1], -1)


def widen_fp4(codes: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Decode E2M1 with 32-bit integer operations alone, which every accelerator has."""
    codes = codes.astype(jnp.int32)
    magnitude = codes & 7
    # From 2 up, a code is the exponent and the first mantissa bit of a float32, less a bias.
    bits = jnp.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 2 * 126) << 22)
    return lax.bitcast_convert_type(bits | (codes & 8) << 28, jnp.float32)


def widen_scales(scales: Array) -> Float[Array, "*shape"]:
    """E8M0's smallest scale, 2 ** -127, becomes zero, as all of float32's denormals do in XLA."""
    if scales.dtype != jnp.uint8:
        return scales.astype(jnp.float32)
    return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)


def to_words(array: Array) -> Int[Array, "*rows words"]:
    """Put neighbours on the last axis into 32-bit words, the first in the lowest bits."""
    count = 4 // array.dtype.itemsize
    grouped = pad_axis(array, -1, count).reshape(*array.shape[:-1], -1, count)
    return lax.bitcast_convert_type(grouped[..., 0] if count == 1 else grouped, jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A matrix for an accelerator's kernel, which decides the layout of the values."""

    values: Array
    scales: Int[Array, "*experts words padded_outputs"]  # from `to_words`, along the groups
    zeros: Int[Array, "*experts words padded_outputs"] | None
    format: WeightFormat = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})  # before padding
    inputs: int = field(metadata={"static": True})


def pack_padded(
    matrix: QuantizedMatrix, multiple: int, arrange: Callable[[Array], Array]
) -> Packed:
    """Pad the inputs and the outputs to a multiple. `arrange` lays out the padded values."""
    form = matrix.format
    values = pad_axis(pad_axis(matrix.values, -1, multiple * form.bits // 8), -2, multiple)
    groups = form.groups(values.shape[-1] * 8 // form.bits)
    scales, zeros = jax.tree.map(
        lambda x: to_words(pad_axis(pad_axis(x, -1, groups), -2, multiple)).swapaxes(-1, -2),
        (matrix.scales, matrix.zeros),
    )
    return Packed(arrange(values), scales, zeros, form, matrix.outputs, matrix.inputs)


def pack_nibbles(nibbles: Int[Array, "*rows values"]) -> Int[Array, "*rows bytes"]:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4
