"""The time of all of SmolLM2-360M's layer matmuls on the CPU kernels, for each weight format.

Run from the repository's root: python -m benchmarks.quantized_products [ROWS...]
"""

import functools
import json
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rounds import take_turns
from tokenloom.engine.kernels.cpu.linear import linear, pack, pack_quantized
from tokenloom.engine.kernels.quantized import WeightFormat
from tokenloom.engine.kernels.quantized_check import random_matrix

LAYERS, HIDDEN, QKV, INNER = 32, 960, 1600, 2560
SHAPES = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
FORMATS = {
    "bfloat16": None,
    "int4 in groups of 64": WeightFormat("int4", 64, "bfloat16"),
    "int4 in groups of 128, with zero points": WeightFormat("int4", 128, "float16", has_zeros=True),
    "MXFP4": WeightFormat("fp4", 32, "uint8"),
    "FP8 by channel": WeightFormat("fp8", None, "bfloat16"),
    "int8 by channel": WeightFormat("int8", None, "bfloat16"),
}


def make_layers(form: WeightFormat | None) -> list[list[Any]]:
    """Each layer has its own copy of the weights, so that they come from memory."""
    layer = []
    for shape in SHAPES:
        matrix, exact = random_matrix(form or WeightFormat("int8"), *shape)
        packer = functools.partial(pack_quantized if form else pack, gated=shape[0] == 2 * INNER)
        layer.append(jax.jit(packer)(matrix if form else exact.astype(jnp.bfloat16)))
    return [jax.tree.map(jnp.copy, layer) for _ in range(LAYERS)]


@jax.jit
def forward(x: jax.Array, layers: list[list[Any]]) -> jax.Array:
    rows = np.int32(len(x))
    for qkv, out, up, down in layers:
        x = linear(linear(x, rows, qkv, QKV)[:, :HIDDEN], rows, out, HIDDEN)
        inner = linear(jnp.tanh(x), rows, up, INNER, activation="silu", gated=True)
        x = linear(inner, rows, down, HIDDEN)
    return x


def milliseconds(x: jax.Array, layers: list[list[Any]]) -> float:
    started = time.perf_counter()
    forward(x, layers).block_until_ready()
    return 1000 * (time.perf_counter() - started)


if __name__ == "__main__":
    models = {name: make_layers(form) for name, form in FORMATS.items()}
    for rows in map(int, sys.argv[1:] or [1, 4, 16, 256]):
        x = jnp.ones((rows, HIDDEN))
        sides = {name: functools.partial(milliseconds, x, each) for name, each in models.items()}
        times = take_turns(sides, rounds=4 if rows > 64 else 16)  # the first round compiles
        medians = {name: round(statistics.median(each[1:]), 1) for name, each in times.items()}
        print(json.dumps({"rows": rows, "ms": medians}), flush=True)
