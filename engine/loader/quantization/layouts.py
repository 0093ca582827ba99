"""Reads each format's tensors into the parts of a `WeightOnly` matrix.

O is a matrix's outputs, I its inputs and G its groups. Words are little-endian int32, filled from
their lowest bits. Stacked experts add a leading axis.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...errors import StartupError
from ...kernels.quantized import Kind, WeightFormat
from ...layers.quantization.weight_only import WeightOnly
from ..tensor_files import FLOATS, StoredTensor
from .config import Quantization

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word each of its eight outputs is

Load = Callable[[], np.ndarray]


def stored_names(name: str) -> list[str]:
    """The tensors that some format keeps in place of the matrix `name`, itself included."""
    suffixes = "", "_packed", "_blocks", "_scales", "_scale", "_scale_inv", "_zero_point"
    module = name.removesuffix(".weight")
    return [name + suffix for suffix in (*suffixes, "_g_idx", "_shape")] + [
        f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")
    ]


@dataclass(frozen=True)
class StoredMatrix:
    """A quantized matrix whose shapes and dtypes are checked. Its loaders read the files."""

    name: str
    format: WeightFormat  # whether zero points are needed is left to `method`
    values: Load
    scales: Load
    zeros: Load | None = None
    groups: Load | None = None  # the group of each input: GPTQ's `g_idx`

    def method(self) -> WeightOnly:
        """Writers store zero points and `g_idx` even where they say nothing, so both are read."""
        form = self.format
        has_zeros = self.zeros is not None and bool((self.zeros() != form.default_zero).any())
        form = WeightFormat(form.kind, form.group_size, form.scale_dtype, has_zeros)
        return WeightOnly(form, reordered=self._order() is not None)

    def read(self, method: WeightOnly) -> dict[str, np.ndarray]:
        parts = {"weight": self.values(), "scale": self.scales()}
        if method.format.has_zeros:
            absent = partial(np.full, parts["scale"].shape, self.format.default_zero, np.int8)
            parts["zero"] = (self.zeros or absent)()
        if (order := self._order()) is not None:
            four_bits = self.format.bits == 4
            columns = (_nibbles(parts["weight"]) if four_bits else parts["weight"]).take(order, -1)
            parts["weight"] = columns[..., ::2] | columns[..., 1::2] << 4 if four_bits else columns
            parts["order"] = order
        return parts

    def _order(self) -> np.ndarray | None:
        """The inputs sorted by group, or None if they already are."""
        if self.groups is None or (size := self.format.group_size) is None:
            return None
        groups = self.groups()
        in_order = np.arange(len(groups)) // size
        if (groups == in_order).all() or (groups == -1).all():  # -1 is compressed-tensors' "unset"
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order).any():
            raise StartupError(f"the g_idx of {self.name} does not make groups of {size} inputs")
        return order


@dataclass(frozen=True)
class MatrixFinder:
    """Looks for the matrix that, were it not quantized, would be the tensor `name`."""

    stored: Mapping[str, StoredTensor]
    quantization: Quantization
    name: str
    shape: tuple[int, ...]  # [O, I]
    transposed: bool  # as floats or plain FP8, it is stored as [I, O]

    def find(self) -> StoredMatrix | None:
        if self._beside("qweight") in self.stored:
            return self._awq() if self.quantization.name == "awq" else self._gptq()
        if f"{self.name}_packed" in self.stored:
            return self._packed()
        if f"{self.name}_blocks" in self.stored:
            return self._mxfp4("_blocks", "_scales")
        # Despite its name, `scale_inv` multiplies the weights, as `scale` does.
        for suffix in "_scale_inv", "_scale":
            if self.name + suffix in self.stored:
                return self._unpacked(suffix)
        return None

    def _unpacked(self, scale_suffix: str) -> StoredMatrix:
        """FP8 or int8 [O, I], with a scale for the tensor, or each output, group or block."""
        *stack, outputs, inputs = self.shape
        shape = (*stack, inputs, outputs) if self.transposed else self.shape
        weight = self._get(self.name, ("float8_e4m3fn", "int8"), shape)
        kind = "int8" if weight.dtype == "int8" else "fp8"

        def values() -> np.ndarray:
            values = weight.read().reshape(shape)
            return values.swapaxes(-1, -2) if self.transposed else values

        form, scales = self._grid(kind, self.name + scale_suffix, self.transposed)
        zeros = self._plain_zeros(form) if kind == "int8" else None
        return StoredMatrix(self.name, form, values, scales, zeros, self._groups("weight_g_idx"))

    def _packed(self) -> StoredMatrix:
        """compressed-tensors: unsigned values in words along I, and zeros in words along O."""
        if self.stored[f"{self.name}_packed"].dtype == "uint8":
            return self._mxfp4("_packed", "_scale")
        *stack, outputs, inputs = self.shape
        words = self._get(f"{self.name}_packed", ("int32",))
        bits = self._bits(words.shape[-1:])
        words.check_shape((*stack, outputs, -(-inputs * bits // 32)))
        form, scales = self._grid("int4" if bits == 4 else "int8", f"{self.name}_scale")
        zeros = self._packed_zeros(form) or self._plain_zeros(form)

        def values() -> np.ndarray:
            return _values(words.read().reshape(*stack, outputs, -1), bits, inputs)

        return StoredMatrix(self.name, form, values, scales, zeros, self._groups("weight_g_idx"))

    def _mxfp4(self, values_suffix: str, scales_suffix: str) -> StoredMatrix:
        """E2M1 in bytes, as [O, I/32, 16] or [O, I/2], and E8M0 scales as [O, I/32]."""
        *rows, inputs = self.shape
        shape = (*rows, inputs // 32, 16) if values_suffix == "_blocks" else (*rows, inputs // 2)
        values = self._get(self.name + values_suffix, ("uint8",), shape)
        scales = self._get(self.name + scales_suffix, ("uint8",), (*rows, -(-inputs // 32)))
        return StoredMatrix(
            self.name,
            WeightFormat("fp4", 32 if inputs > 32 else None, "uint8"),
            lambda: values.read().reshape(*rows, inputs // 2),
            lambda: scales.read().reshape(*rows, -1),
        )

    def _gptq(self) -> StoredMatrix:
        """Words [I * bits / 32, O], scales [G, O], and zeros in words [G, O * bits / 32]."""
        outputs, inputs = self.shape[-2:]
        words = self._get(self._beside("qweight"), ("int32",))
        bits = self._bits(words.shape[:1])
        words.check_shape((*self.shape[:-2], -(-inputs * bits // 32), outputs))
        form, scales = self._grid("int4" if bits == 4 else "int8", self._beside("scales"), True)
        shape = form.groups(inputs), -(-outputs * bits // 32)
        stored_zeros = self._get(self._beside("qzeros"), ("int32",), shape)

        def zeros() -> np.ndarray:
            packed = stored_zeros.read().view(np.uint32).reshape(shape)
            if self.quantization.zeros_less_one:
                # GPTQModel subtracts from whole words, so a zero of 0 borrows from its neighbour.
                packed = packed + np.uint32(0x11111111 if bits == 4 else 0x01010101)
            return _unpack_zeros(packed, bits)[:, :outputs].T

        def values() -> np.ndarray:
            return _values(words.read().reshape(-1, outputs).T, bits, inputs)

        return StoredMatrix(self.name, form, values, scales, zeros, self._groups("g_idx"))

    def _awq(self) -> StoredMatrix:
        """Words [I, O/8] and zeros in words [G, O/8], both in AWQ's order, and scales [G, O]."""
        outputs, inputs = self.shape[-2:]
        shape = (*self.shape[:-2], inputs, outputs // 8)
        words = self._get(self._beside("qweight"), ("int32",), shape)
        form, scales = self._grid("int4", self._beside("scales"), True)
        zeros = self._get(self._beside("qzeros"), ("int32",), (form.groups(inputs), outputs // 8))

        def values() -> np.ndarray:
            return _awq_values(words.mapped().view(np.uint32).reshape(inputs, -1))

        def zero_points() -> np.ndarray:
            nibbles = _unpack_zeros(zeros.read().reshape(-1, outputs // 8), 4)
            return nibbles.T[np.arange(outputs).reshape(-1, 8)[:, _AWQ_ORDER].reshape(-1)]

        return StoredMatrix(self.name, form, values, scales, zero_points)

    def _bits(self, words: tuple[int, ...]) -> int:
        """Any width but 8 bits is taken for 4, and is then refused for its shape."""
        return 8 if words == (-(-self.shape[-1] // 4),) else 4

    def _grid(self, kind: Kind, name: str, transposed: bool = False) -> tuple[WeightFormat, Load]:
        """The format that the scales imply, and their loader."""
        scales = self._get(name, (*FLOATS, "uint8"))
        group_size, load = self._spread(scales, transposed)
        try:
            return WeightFormat(kind, group_size, scales.dtype), load
        except ValueError as error:
            raise StartupError(f"the tensor {scales.name}: {error}") from None

    def _spread(self, tensor: StoredTensor, transposed: bool) -> tuple[int | None, Load]:
        """Take a number for the tensor, or each output, group or block. The loader gives [O, G]."""
        *stack, outputs, inputs = self.shape
        shape, stated = tensor.shape, self.quantization
        if transposed := transposed and len(shape) == len(self.shape):
            shape = (*shape[:-2], shape[-1], shape[-2])
        shape += (1,) * (len(self.shape) - len(shape))
        rows = _block_size(outputs, shape[-2], stated.block_outputs)
        columns = _block_size(inputs, shape[-1], stated.block_inputs)
        if not rows or not columns or shape[:-2] not in (tuple(stack), (1,) * len(stack)):
            raise StartupError(
                f"the tensor {tensor.name} has shape {tensor.shape}, which fits no blocks or "
                f"groups of a matrix of {self.shape}"
            )

        def load() -> np.ndarray:
            grid = tensor.read().swapaxes(-1, -2) if transposed else tensor.read().reshape(shape)
            grid = grid[..., np.arange(outputs) // rows, :] if rows > 1 else grid
            return np.broadcast_to(grid, (*stack, outputs, shape[-1]))

        return columns if columns < inputs else None, load

    def _packed_zeros(self, form: WeightFormat) -> Load | None:
        words = self.stored.get(f"{self.name}_zero_point")
        if words is None or words.dtype != "int32":
            return None
        *stack, outputs, inputs = self.shape
        words.check_shape(shape := (*stack, -(-outputs * form.bits // 32), form.groups(inputs)))

        def load() -> np.ndarray:
            by_group = words.read().reshape(shape).swapaxes(-1, -2)
            return _unpack_zeros(by_group, form.bits)[..., :outputs].swapaxes(-1, -2)

        return load

    def _plain_zeros(self, form: WeightFormat) -> Load | None:
        """compressed-tensors' signed zero points, where they are not packed."""
        if f"{self.name}_zero_point" not in self.stored:
            return None
        scales = self._get(f"{self.name}_scale", (form.scale_dtype,))
        _, load = self._spread(self._get(f"{self.name}_zero_point", ("int8",), scales.shape), False)
        return lambda: load() + np.int8(form.default_zero)

    def _groups(self, part: str) -> Load | None:
        if (name := self._beside(part)) not in self.stored:
            return None
        return self._get(name, ("int32",), self.shape[-1:]).read

    def _beside(self, part: str) -> str:
        return f"{self.name.removesuffix('.weight')}.{part}"

    def _get(
        self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None
    ) -> StoredTensor:
        if (tensor := self.stored.get(name)) is None:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor.check_dtype(*dtypes)
        if shape is not None:
            tensor.check_shape(shape)
        return tensor


def _block_size(size: int, blocks: int, stated: tuple[int, ...]) -> int | None:
    """The length of each of `blocks` along an axis. Only a stated one may leave the last short."""
    even = () if not blocks or size % blocks else (size // blocks,)
    fitting = (each for each in (size, *stated, *even) if -(-size // each) == blocks)
    return next(fitting, None)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def _values(words: np.ndarray, bits: int, inputs: int) -> np.ndarray:
    """Words of unsigned values as our bytes: int4 is unsigned too, and int8 is signed."""
    packed = np.ascontiguousarray(words).view(np.uint8)[..., : inputs * bits // 8]
    return packed if bits == 4 else (packed ^ 0x80).view(np.int8)


def _awq_values(words: np.ndarray) -> np.ndarray:
    """Words [I, O/8] as our bytes [O, I/2]. Whole words are transposed, as bytes would be slow."""
    even, odd = (np.ascontiguousarray(words[start::2].T) for start in (0, 1))
    low = np.uint32(0x0F0F0F0F)
    # Each byte pairs two inputs of one output: the words' low nibbles, and then their high ones.
    pairs = even & low | (odd & low) << 4, even >> 4 & low | odd & ~low
    packed = np.empty((len(even), 8, even.shape[1]), np.uint8)
    for output, nibble in enumerate(_AWQ_ORDER):
        packed[:, output] = pairs[nibble % 2].view(np.uint8)[:, nibble // 2 :: 4]
    return packed.reshape(-1, even.shape[1])


def _unpack_zeros(words: np.ndarray, bits: int) -> np.ndarray:
    packed = np.ascontiguousarray(words).view(np.uint8)
    return (_nibbles(packed) if bits == 4 else packed ^ 0x80).view(np.int8)
