"""Writes a step's tokens in place to our attention kernel's cache: [pages, page size, columns].

There the tokens lie along a tiled axis, where a copy cannot move one alone. So each program reads
one tile of a page, puts in the tokens of the one row that writes there, and writes the tile back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ....sampling.shapes import Array, Float, Int
from ..tiling import assign_tiles

TILE_TOKENS = 32  # of FP8 in a vector register


class TileRuns(NamedTuple):
    """Each run is the tokens that one row writes to one tile. All this is in scalar memory."""

    page: Int[Array, "runs"]
    offset: Int[Array, "runs"]  # of its first token, within the page
    first: Int[Array, "runs"]  # its first token, within the step
    length: Int[Array, "runs"]
    total: Int[Array, "1"]  # at least 1: a step of only padding has an empty run


def _tile_tokens(page_size: int) -> int:
    return page_size if page_size % TILE_TOKENS else TILE_TOKENS


def find_tile_runs(
    positions: Int[Array, "tokens"],
    pages: Int[Array, "tokens"],
    query_starts: Int[Array, "rows+1"],
    page_size: int,
) -> TileRuns:
    tokens, tile = len(positions), _tile_tokens(page_size)
    starts, ends = query_starts[:-1], query_starts[1:]
    origins = starts - positions[starts] % tile  # the token that would start the row's first tile
    counts = jnp.where(starts < ends, pl.cdiv(ends - origins, tile), 0)
    row, nth, filled = assign_tiles(counts, min(tokens, 2 * len(counts) + tokens // tile))
    origin = origins[row] + nth * tile
    first = jnp.where(filled, jnp.maximum(origin, starts[row]), 0)
    length = jnp.where(filled, jnp.minimum(origin + tile, ends[row]) - first, 0)
    total = jnp.maximum(counts.sum(), 1)[None]
    return TileRuns(pages[first], positions[first] % page_size, first, length, total)


def _kernel(runs: TileRuns, new: Any, following: Any, old: Any, out: Any) -> None:
    """The run starts in the tile of tokens `new`, and may end in `following`."""
    run, tile = pl.program_id(0), out.shape[0]
    source, target = lax.rem(runs.first[run], tile), lax.rem(runs.offset[run], tile)
    line = lax.broadcasted_iota(jnp.int32, out.shape, 0)
    # Only 32-bit values can be rotated by a variable amount. Widening them loses nothing.
    new, following, old = (ref[...].astype(jnp.float32) for ref in (new, following, old))
    tokens = jnp.where(line >= source, new, following)
    tokens = pltpu.roll(tokens, lax.rem(target - source + tile, tile), axis=0)
    in_run = (line >= target) & (line < target + runs.length[run])
    out[...] = jnp.where(in_run, tokens, old).astype(out.dtype)


def write_tiles(
    cache: Float[Array, "pages page_size columns"],
    new: Float[Array, "tokens columns"],
    runs: TileRuns,
) -> Float[Array, "pages page_size columns"]:
    tile, width = _tile_tokens(cache.shape[1]), cache.shape[2]
    new = jnp.pad(new, ((0, -len(new) % tile), (0, 0)))

    def tile_with(token: Any) -> pl.BlockSpec:
        return pl.BlockSpec((tile, width), lambda i, runs: (lax.div(token(i, runs), tile), 0))

    in_cache = pl.BlockSpec(
        (None, tile, width), lambda i, runs: (runs.page[i], lax.div(runs.offset[i], tile), 0)
    )
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(runs.total[0],),
            in_specs=[
                tile_with(lambda i, runs: runs.first[i]),
                tile_with(lambda i, runs: runs.first[i] + jnp.maximum(runs.length[i] - 1, 0)),
                in_cache,
            ],
            out_specs=in_cache,
        ),
        input_output_aliases={len(runs) + 2: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="kv_cache_write",
    )(runs, new, new, cache)
