"""Compares a backend with NumPy on a few decodes and prefills, on the first local device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..architecture.state import PagedState
from ..limits import RESERVED_PAGE
from .backend import AttentionMetadata
from .cache import PagedCache, page_shapes, plan_attention
from .storage import FP8, FP8_MAX

# Each row is (cached tokens, new tokens). Decodes come first, as in the engine.
# There are two batches because the GPU backend launches small and large steps differently.
FEW_TOKENS = ((0, 1), (16, 1), (1100, 1), (0, 37), (250, 1))
MANY_TOKENS = (*FEW_TOKENS, (61, 230))
# With speculation, leading rows of up to this many tokens count as rows with drafts.
DRAFT_TOKENS = 9
DRAFT_ROWS = ((1020, 5), (63, 2), (300, DRAFT_TOKENS))
# This window is shorter than the long contexts above, yet long enough for the GPU backend to split.
SHORT_WINDOW = 200


@dataclass(frozen=True)
class Case:
    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    window: int | None = None
    logit_softcap: float | None = None
    rows: tuple[tuple[int, int], ...] = MANY_TOKENS
    first_page: int = RESERVED_PAGE + 1
    sinks: bool = False
    latent_size: int | None = None
    shared: bool = False  # another layer writes the pages
    fp8: bool = False
    drafts: bool = False  # speculation is on

    @property
    def state(self) -> PagedState:
        return PagedState(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            window=self.window,
            logit_softcap=self.logit_softcap,
            sinks=self.sinks,
            latent_size=self.latent_size,
            shared_from=0 if self.shared else None,
        )

    @property
    def cache_dtype(self) -> str:
        return FP8.name if self.fp8 else self.dtype


def cases_for(states: Iterable[PagedState], dtype: str, cache_dtype: str) -> list[Case]:
    """One case for each distinct way in which these layers attend, in a fixed order.

    The rows are short, so a short window stands in for a longer one. A layer that shares pages also
    stands for the one that writes them, since its case runs the same kernels.
    """
    shared: dict[Case, bool] = {}
    for state in states:
        case = Case(
            state.heads,
            state.kv_heads,
            state.head_size,
            dtype,
            state.window and min(state.window, SHORT_WINDOW),
            state.logit_softcap,
            sinks=state.sinks,
            latent_size=state.latent_size,
            fp8=cache_dtype == FP8.name,
        )
        shared[case] = shared.get(case, False) or state.shared_from is not None
    return [replace(case, shared=is_shared) for case, is_shared in shared.items()]


def with_drafts(case: Case) -> Case:
    """Turn speculation on, and add rows with drafts after the decodes."""
    decodes = count_leading([new for _, new in case.rows], 1)
    rows = *case.rows[:decodes], *DRAFT_ROWS, *case.rows[decodes:]
    return replace(case, rows=rows, drafts=True)


def count_leading(sizes: Sequence[int], most: int) -> int:
    """How many rows at the start have from 1 to `most` tokens."""
    return next((row for row, size in enumerate(sizes) if not 1 <= size <= most), len(sizes))


def tolerance(case: Case) -> float:
    # A TPU's kernel does not ask for exact float32 products.
    return 1e-3 if case.dtype == "float32" and jax.default_backend() != "tpu" else 5e-2


def error_in_tolerances(backend: Any, case: Case) -> float:
    """Return the largest error over the tolerance, so up to 1 passes. Outputs are of order 1."""
    error = np.abs(run_case(backend, case) - plain_attention(case)).max()
    return float(np.nan_to_num(error / tolerance(case), nan=np.inf))


def draw_inputs(case: Case) -> list[list[np.ndarray]]:
    """Draw each row's new queries, and its whole context's keys and, unless latent, values.

    They are drawn from the last token back, so they do not depend on how many tokens are cached.
    """

    def draw(seed: tuple[int, int], tokens: int, heads: int, scale: float) -> np.ndarray:
        shape = tokens, heads, case.head_size
        drawn = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return (scale * drawn[::-1]).astype(case.dtype)

    parts = (1,) if case.latent_size else (1, 2)
    return [
        [
            draw((row, 0), new, case.heads, 2 / case.head_size**0.5),
            *(draw((row, part), cached + new, case.kv_heads, 1) for part in parts),
        ]
        for row, (cached, new) in enumerate(case.rows)
    ]


def draw_sinks(case: Case) -> np.ndarray | None:
    """The sinks run from one that outweighs a long context to one that barely counts."""
    return np.linspace(8, -2, case.heads, dtype=np.float32) if case.sinks else None


def plain_attention(case: Case) -> np.ndarray:
    """The reference for `run_case`: attention written out in NumPy, in float64."""
    outputs, sinks, group = [], draw_sinks(case), case.heads // case.kv_heads
    for (cached, new), (queries, *stored) in zip(case.rows, draw_inputs(case), strict=True):
        if case.fp8:
            stored = [np.where(np.isinf(x), np.nan, x.clip(-FP8_MAX, FP8_MAX)) for x in stored]
        stored = [x.astype(case.cache_dtype).astype(float).swapaxes(0, 1) for x in stored]
        keys, values = stored[0], stored[-1][..., : case.latent_size]
        age = np.arange(cached, cached + new)[:, None] - np.arange(cached + new)
        visible = (age >= 0) & (age < (case.window or cached + new))
        out = np.empty((new, case.heads, values.shape[-1]))
        for head in range(case.heads):
            scores = queries[:, head].astype(float) @ keys[head // group].T
            if case.logit_softcap:
                scores = case.logit_softcap * np.tanh(scores / case.logit_softcap)
            weights = np.exp(scores) * visible
            total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[head]))
            out[:, head] = weights @ values[head // group] / total
        outputs.append(out)
    return np.concatenate(outputs)


def run_case(backend: Any, case: Case) -> np.ndarray:
    """Cache each row's history, and then attend its new tokens.

    Unused cache holds NaN, and so do the pages that the table names before a row's window.
    """
    inputs, page_size = draw_inputs(case), backend.page_size
    longest = -(-max(map(sum, case.rows)) // page_size)
    unused_page = case.first_page + len(case.rows) * longest
    table = np.random.default_rng(0).permutation(range(case.first_page, unused_page))
    table = table.reshape(-1, longest)
    (shape,) = page_shapes(backend, unused_page + 1, case.state, case.cache_dtype)
    nan = np.array(np.nan, case.cache_dtype).view(shape.dtype)

    def view(array: Any, batch: AttentionMetadata, state: PagedState) -> PagedCache:
        plan = plan_attention(backend, batch, state, case.dtype)
        return PagedCache(backend, state, plan, (array,))

    def write(array: Any, batch: AttentionMetadata, keys: Any, values: Any = None) -> PagedCache:
        return view(array, batch, replace(case.state, shared_from=None)).write(keys, values)

    def attend(array: Any, batch: AttentionMetadata, stored: Any, queries: Any, sinks: Any) -> Any:
        cache = write(array, batch, *stored)
        if case.shared:
            cache = view(cache.arrays[0], batch, case.state)
        return cache.attend(queries, sinks)[0]

    def flatten(rows: Iterable[np.ndarray], batch: AttentionMetadata) -> np.ndarray:
        flat = np.concatenate(list(rows))
        return np.pad(flat, ((0, len(batch.positions) - len(flat)), (0, 0), (0, 0)))

    def step(spans: Sequence[range]) -> tuple[AttentionMetadata, list[np.ndarray]]:
        batch = make_metadata(spans, table, page_size, case.drafts)
        rows = [
            [x[s.start : s.stop] for x in row[1:]] for row, s in zip(inputs, spans, strict=True)
        ]
        return batch, [flatten(part, batch) for part in zip(*rows, strict=True)]

    batch, stored = step([range(cached) for cached, _ in case.rows])
    (array,) = jax.jit(lambda *arguments: write(*arguments).arrays)(
        jnp.full(shape.shape, nan), batch, *stored
    )
    if case.window:
        table = table.copy()
        for pages, (cached, _) in zip(table[::-1], case.rows, strict=True):
            pages[: max(cached - case.window + 1, 0) // page_size] = unused_page
    spans = [range(cached, cached + new) for cached, new in case.rows]
    batch, stored = step(spans)
    queries = flatten((row[0] for row in inputs), batch)
    out = jax.jit(attend)(array, batch, stored, queries, draw_sinks(case))
    return np.asarray(out, np.float32)[: sum(map(len, spans))]


def make_metadata(
    spans: Sequence[range], table: np.ndarray, page_size: int, drafts: bool = False
) -> AttentionMetadata:
    """Row i holds the positions `spans[i]`. Slots run in reverse, so that they differ from rows."""
    sizes = [len(span) for span in spans]
    slots, spare = np.arange(len(spans))[::-1], 32 - sum(sizes) % 32
    positions = np.array([position for span in spans for position in span], int)
    fields = {
        "positions": np.pad(positions, (0, spare)),
        "write_pages": np.pad(table[slots.repeat(sizes), positions // page_size], (0, spare)),
        "row_count": len(spans),
        "decode_count": count_leading(sizes, 1),
        "query_starts": np.cumsum([0, *sizes, 0, 0]),
        "context_lengths": np.pad([span.stop for span in spans], (0, 2)),
        "slots": np.pad(slots, (0, 2)),
        "page_table": table,
    }
    if drafts:
        fields["draft_count"] = count_leading(sizes, DRAFT_TOKENS) - fields["decode_count"]
    return AttentionMetadata(
        **{name: jnp.asarray(field, jnp.int32) for name, field in fields.items()}
    )
