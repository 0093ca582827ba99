"""The gated delta rule for CUDA GPUs: sizes and launches the kernels of kernels/gpu/delta_rule.py.

The kernels are imported when they are first traced, so that the state can be sized without Triton.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from ....sampling.shapes import Array, Int
from ...kernels.tiling import MIN_DOT_SIZE, assign_tiles, next_power_of_2
from ..cache import RecurrentCache, RecurrentMetadata
from .backend import DeltaShape, DeltaWeights
from .tokenwise import CHUNK, gated_norm, prepare, read_history

STRIP = 32  # the columns of a head's state that one thread block keeps in registers
WINDOW_BLOCK = 2048  # the channels of a window that one thread block copies


@dataclass(frozen=True)
class GpuDeltaRule:
    shape: DeltaShape
    dtype: str  # of queries, keys and values, and of the inputs to a chunk's products
    interpret: bool = False
    batch_invariant: bool = False

    def __call__(
        self, qkvz: Array, ba: Array, weights: DeltaWeights, cache: RecurrentCache
    ) -> tuple[Array, RecurrentCache]:
        from ...kernels.gpu import delta_rule as kernels
        from ...kernels.gpu.launch import launch

        shape, batch, history = self.shape, cache.batch, read_history(cache)
        (windows, matrices), tokens, heads = cache.arrays, len(qkvz), shape.value_heads
        *qkv, betas, log_decays = prepare(qkvz, ba, weights, history, shape, self.batch_invariant)
        queries, keys, values = (x.astype(self.dtype) for x in qkv)
        run = partial(launch, warps=4, stages=1, interpret=self.interpret)
        sizes: dict[str, Any] = {
            "key_heads": shape.key_heads,
            "heads": heads,
            "key_size": shape.key_size,
            "key_block": max(MIN_DOT_SIZE, next_power_of_2(shape.key_size)),
        }
        strips: dict[str, Any] = {"value_size": shape.columns, "strip": STRIP}
        rows = len(history.windows)
        strip_grid = rows * heads * -(-shape.columns // STRIP)
        counts = jnp.stack([batch.first_prefill, batch.row_count])
        tables = counts, batch.query_starts, batch.read_entries, batch.write_entries
        results = [_floats(*matrices.shape), _floats(*values.shape)]

        (windows,) = run(
            kernels.store_windows,
            [batch.write_entries, *history, qkvz, windows],
            [_floats(*windows.shape)],
            grid=tokens * -(-shape.channels // WINDOW_BLOCK),
            in_place=1,
            length=shape.taps - 1,
            channels=shape.channels,
            width=qkvz.shape[1],
            block=WINDOW_BLOCK,
        )
        matrices, out = run(
            kernels.decode_rows,
            [*tables, queries, keys, values, betas, log_decays, matrices],
            results,
            grid=strip_grid,
            in_place=1,
            drafts=batch.draft_count is not None,
            **sizes | strips,
        )
        chunks = _cut_into_chunks(batch, rows)
        solved = run(
            kernels.solve_chunks,
            [chunks, queries, keys, betas, log_decays],
            [_floats(tokens, heads), *[ShapeDtypeStruct((tokens, heads, CHUNK), self.dtype)] * 2],
            grid=chunks.shape[1] * heads,
            chunk=CHUNK,
            levels=CHUNK.bit_length() - 1,
            **sizes,
        )
        matrices, out = run(
            kernels.prefill_rows,
            [*tables, queries, keys, values, *solved, matrices, out],
            results,
            grid=strip_grid,
            in_place=2,
            chunk=CHUNK,
            **sizes | strips,
        )
        return gated_norm(out, qkvz, weights, batch), cache._replace(arrays=(windows, matrices))


def _cut_into_chunks(batch: RecurrentMetadata, rows: int) -> Int[Array, "2 chunks"]:
    """Give the first token of each chunk of the prefill rows, and the tokens left in its row."""
    starts, row, tokens = batch.query_starts[: rows + 1], jnp.arange(rows), len(batch.write_entries)
    prefills = (row >= batch.first_prefill) & (row < batch.row_count)
    counts = jnp.where(prefills, -(-jnp.diff(starts) // CHUNK), 0)
    # Each row may end in a partly filled chunk.
    owner, nth, filled = assign_tiles(counts, min(tokens, rows + tokens // CHUNK))
    first = starts[owner] + nth * CHUNK
    return jnp.stack([first, jnp.where(filled, starts[owner + 1] - first, 0)])


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)
