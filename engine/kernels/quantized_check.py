"""Checks a product with quantized weights against NumPy."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...sampling.shapes import Array
from .quantized import QuantizedMatrix, WeightFormat

# Of a result near 1. A kernel may round each weight to the activations' dtype.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def random_matrix(form: WeightFormat, *shape: int) -> tuple[QuantizedMatrix, np.ndarray]:
    """Return a matrix that uses every code, and its weights. Each output's have a norm near 1."""
    rng, inputs = np.random.default_rng(0), shape[-1]
    codes = rng.integers(0, 2**form.bits, shape, np.uint8)
    if form.kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    types = {"int8": np.int8, "fp8": jnp.float8_e4m3fn, "int4": np.uint8, "fp4": jnp.float4_e2m1fn}
    values = codes.view(types[form.kind])
    stored = codes[..., ::2] | codes[..., 1::2] << 4 if form.bits == 4 else values

    by_group = *shape[:-1], form.groups(inputs)
    group_of = np.arange(inputs) // (form.group_size or inputs)
    low, high = (0, 17) if form.kind == "int4" else (-128, 128)
    zeros = rng.integers(low, high, by_group, np.int8) if form.has_zeros else None
    centred = values.astype(np.float64) - (
        form.default_zero if zeros is None else zeros[..., group_of]
    )
    scales = 2 ** rng.uniform(-2, 1, by_group) / np.sqrt((centred**2).mean() * inputs)
    is_e8m0 = form.scale_dtype == "uint8"
    scales = scales.astype(jnp.dtype(jnp.float8_e8m0fnu if is_e8m0 else form.scale_dtype))
    matrix = QuantizedMatrix(stored, scales.view(form.scale_dtype), zeros, form)  # pyright: ignore[reportArgumentType]
    return matrix, centred * scales.astype(np.float64)[..., group_of]


def error_in_tolerances(
    product: Callable[..., Array],
    form: WeightFormat,
    dtype: str,
    inputs: int,
    outputs: int,
    cases: Sequence[int | Sequence[int]],
) -> float:
    """Return the largest error over the tolerance.

    A case is the rows for `product(x, matrix)`, or each expert's for `product(x, matrix, sizes)`.
    """
    rng, errors = np.random.default_rng(1), []
    for case in cases:
        sizes = np.array(case, np.int32)
        matrix, weights = random_matrix(form, *sizes.shape, outputs, inputs)
        x = rng.normal(0, 1, (sizes.sum(), inputs)).astype(jnp.dtype(dtype))
        found = jax.jit(product)(x, matrix, *[sizes] * sizes.ndim)
        groups = np.split(x.astype(np.float64), sizes.cumsum()[:-1])
        each = zip(groups, weights.reshape(-1, outputs, inputs), strict=True)
        expected = np.concatenate([rows @ weight.T for rows, weight in each])
        errors.append(np.abs(np.asarray(found) - expected).max())
    return float(np.nan_to_num(np.max(errors) / TOLERANCES[dtype], nan=np.inf))
