"""Compares an accelerator's kernel for quantized matrices with NumPy, in this model's formats."""

from typing import NamedTuple

from ...architecture import Architecture
from ...config import Numerics
from ...distributed.sharding import RULES, Split
from ...kernels.quantized import WeightFormat
from ...layers.linear.quantized import accelerator_kernel
from ...layers.quantization.method import is_embedding
from ...layers.quantization.weight_only import WeightOnly, format_of_shard
from ...models.tensors import alignments, methods_of, specs

OUTPUTS = 384  # a few tiles; the served shapes are compiled and run before the engine is ready


class Product(NamedTuple):
    format: WeightFormat
    inputs: int
    grouped: bool  # by expert


def quantized_products(arch: Architecture, devices: int) -> list[Product]:
    """The distinct products that one device would give the kernel. Most models have none."""
    found = []
    for kind in dict.fromkeys([None, *arch.layers]):
        tensor_specs, units = specs(arch, kind), alignments(arch, kind, devices)
        for module, method in methods_of(arch, kind).items():
            if not isinstance(method, WeightOnly) or is_embedding(module):
                continue
            spec, form = tensor_specs[f"{module}.weight"], method.format
            axis, inputs = spec.axes[-1], spec.shape[-1]
            if axis in RULES and devices > 1:
                unit = units[axis] if RULES[axis] is Split.PADDING else 1
                inputs = -(-inputs // (unit * devices)) * unit
                form = format_of_shard(form, inputs)
            found.append(Product(form, inputs, spec.axes[0] == "experts"))
    return list(dict.fromkeys(found))


def error_in_tolerances(numerics: Numerics, products: list[Product]) -> float:
    """The largest error as a multiple of its tolerance, so at most 1 passes."""
    kernel, _ = accelerator_kernel(numerics.platform)
    return max(
        kernel.error_in_tolerances(numerics, form, inputs, OUTPUTS, grouped)
        for form, inputs, grouped in products
    )
