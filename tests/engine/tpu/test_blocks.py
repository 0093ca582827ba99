"""The attention kernel's block sizes and the experts' tiles."""

import itertools
import math
from dataclasses import astuple, replace
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import tuned_block_sizes  # noqa: TID251
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from tokenloom.engine.attention.self_test import Case, draw_sinks, make_metadata
from tokenloom.engine.attention.tpu import TpuAttention
from tokenloom.engine.config import Numerics
from tokenloom.engine.kernels.tpu import grouped_matmul
from tokenloom.engine.kernels.tpu.attention_blocks import tuned_blocks

MIB = 2**20


def tracing_for(device_kind):
    """As `shard_map` does for the devices of its mesh, whatever the local one is."""
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    return use_abstract_mesh(AbstractMesh((1,), ("model",), abstract_device=device))


def blocks_for(heads, kv_heads, size, page_size, tokens, context, dtype="bfloat16"):
    queries = jax.ShapeDtypeStruct((tokens, heads, size), dtype)
    cache = jax.ShapeDtypeStruct((100, page_size, 2 * kv_heads, size), dtype)
    return tuned_blocks(queries, cache, context // page_size)


@pytest.mark.parametrize(("kind", "table"), [("TPU v5 lite", "TPU v5"), ("TPU v6 lite", "TPU v6")])
def test_a_shape_in_the_table_gets_what_jax_would_choose_on_that_chip(kind, table):
    entries = tuned_block_sizes.TUNED_BLOCK_SIZES[table]
    found_by_jax = [key for key in entries if key[2].bit_count() == key[-1].bit_count() == 1]
    assert len(found_by_jax) > 300
    for key in found_by_jax:
        with mock.patch.object(jax, "devices", lambda: [SimpleNamespace(device_kind=kind)]):
            expected = tuned_block_sizes.get_tuned_block_sizes(*key[:-1], key[-1] // key[5])
        with tracing_for(kind):
            assert blocks_for(*key[2:])[:2] == expected, key


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x"])
def test_a_long_context_gets_blocks_of_2048_keys(kind):
    with tracing_for(kind):
        assert blocks_for(8, 1, 128, 64, 2048, 32768).pages == 32


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5", "TPU v6 lite"])
def test_blocks_beyond_the_table_leave_room_in_vmem(kind):
    for (heads, kv_heads), size, page_size, context, dtype in itertools.product(
        [(1, 1), (16, 1), (7, 1), (28, 4), (32, 8)],
        [128, 256, 512],
        [16, 64],
        [640, 4096, 131072],
        ["bfloat16", "float32"],
    ):
        with tracing_for(kind):
            blocks = blocks_for(heads, kv_heads, size, page_size, 2048, context, dtype)
        keys, itemsize = blocks.pages * page_size, 4 if dtype == "float32" else 2
        buffers = 2 * keys * 2 * kv_heads * size * itemsize
        scores = 4 * keys * blocks.queries * heads // kv_heads
        queries = blocks.queries * heads * size * (4 * itemsize + 4)
        assert 0 < keys <= context
        assert buffers + 3 * scores + queries <= (blocks.vmem_limit_bytes or 16 * MIB)
        assert 2 * 4 * keys * size <= (blocks.vmem_limit_bytes or 16 * MIB) / 6  # widened


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "case",
    [
        Case(64, 8, 64, "", 128, sinks=True),
        Case(8, 1, 64, "", sinks=True),
        Case(16, 1, 576, "", latent_size=512),
        Case(128, 1, 576, "", latent_size=512),
        Case(32, 4, 512, "", fp8=True),
        Case(32, 16, 256, "", fp8=True),
        Case(28, 4, 128, "", fp8=True),
    ],
    ids=lambda case: str(astuple(case)[:3]),
)
def test_our_kernels_blocks_leave_room_in_any_chips_vmem(case, dtype):
    case, backend = replace(case, dtype=dtype), TpuAttention(64)
    cache = backend.cache_shape(9, case.state, case.cache_dtype)
    batch = make_metadata([range(2000)], np.zeros((1, 32), int), 64)

    def attend(cache):
        queries = jnp.zeros((len(batch.positions), case.heads, case.head_size), dtype)
        plan = backend.plan(batch, case.state, dtype)
        return backend.attend(cache, queries, draw_sinks(case), plan, case.state)

    (call,) = (e for e in jax.make_jaxpr(attend)(cache).eqns if e.primitive.name == "pallas_call")
    refs = [ref.aval for ref in call.params["jaxpr"].invars]
    *blocks, buffers, row_max, row_sum, acc = [
        r for r in refs if r.ndim > 2 and r.shape != cache.shape
    ]

    def size(ref):
        return math.prod(ref.shape[:-1]) * max(ref.shape[-1], 128) * ref.dtype.itemsize

    scores = 4 * acc.shape[1] * buffers.shape[1] * 64
    held = sum(map(size, [*blocks, *blocks, buffers, row_max, row_sum, acc]))
    assert held + 3 * scores <= 13 * MIB  # of 16, beside one head's widened keys and values


@pytest.mark.parametrize(
    ("shape", "tiling"),
    [
        ((128, 128, 2048, 384), (128, 2048, 384)),  # Qwen3-30B-A3B on four chips, decoding
        ((16384, 128, 192, 2048), (256, 192, 2048)),  # and its other product, in prefill
        ((32, 8, 4096, 3584), (32, 1024, 1792)),  # Mixtral 8x7B on eight: 2,048 inputs do not fit
        ((4096, 8, 1792, 4096), (512, 896, 1024)),
    ],
    ids=str,
)
def test_the_experts_tiles_divide_their_matrices_and_fit_in_vmem(shape, tiling):
    assert grouped_matmul.choose_tiling(*shape, itemsize=2) == tiling


@pytest.mark.parametrize("int8", [False, True])
def test_rows_padded_to_a_tile_meet_only_their_own_expert(int8):
    assert grouped_matmul.error_in_tolerances(Numerics("bfloat16", "tpu", int8), 40, 24) == 0
