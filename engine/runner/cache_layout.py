"""Arranges the layers' declared state into pools, page tables and arrays on the devices.

Layers whose pages have one shape draw on one pool, whatever their windows. The pool is a few
buffers, and a page is one index in all of them. Each table serves at most one layer in each buffer.
So a page that leaves a window can serve a full layer next, and no memory is set aside for either.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..architecture.state import LayerState, PagedState
from ..limits import Table

# A table with fewer layers than the pool has buffers wastes the rest of each of its pages.
MAX_WASTE = 0.15


class Buffer(NamedTuple):
    """The arrays that a layer is passed. Several paged layers may be passed the same ones."""

    state: LayerState
    pool: int | None  # None for a recurrent state, which has the pool of entries


class Plan(NamedTuple):
    """What a step computes once for all layers that attend alike, or for all recurrent ones."""

    state: PagedState | None
    table: int | None


class Place(NamedTuple):
    buffer: int
    plan: int


class CacheLayout(NamedTuple):
    tables: tuple[Table, ...]
    buffers: tuple[Buffer, ...]
    plans: tuple[Plan, ...]
    places: tuple[Place, ...]  # one for each layer


def arrange_cache(states: Sequence[LayerState]) -> CacheLayout:
    by_shape: dict[tuple[int | None, ...], dict[int, PagedState]] = {}
    for layer, state in enumerate(states):
        if isinstance(state, PagedState) and state.shared_from is None:
            shape = state.kv_heads, state.head_size, state.latent_size
            by_shape.setdefault(shape, {})[layer] = state

    tables: dict[tuple[Table, int], int] = {}  # the nth table of a pool and a window
    buffers: list[Buffer] = []
    homes: dict[int, tuple[int, int]] = {}  # each paged layer's buffer and table
    for pool, layers in enumerate(by_shape.values()):
        windows = Counter(state.window for state in layers.values())
        count = _buffer_count(windows)
        queue = list(range(len(buffers), len(buffers) + count))  # least recently used first
        buffers += [Buffer(next(iter(layers.values())), pool)] * count
        served = Counter[tuple[int, int | None]]()
        for layer, state in layers.items():
            # Neighbours get different buffers, so that groups of layers can share a program.
            buffer = min(queue, key=lambda each, window=state.window: served[each, window])
            table = Table(pool, state.window), served[buffer, state.window]
            homes[layer] = buffer, tables.setdefault(table, len(tables))
            served[buffer, state.window] += 1
            queue.remove(buffer)
            queue.append(buffer)

    plans: dict[Plan, int] = {}
    places = []
    for layer, state in enumerate(states):
        if isinstance(state, PagedState):
            buffer, table = homes[layer if state.shared_from is None else state.shared_from]
            plan = Plan(replace(state, shared_from=None), table)
        else:
            buffer, plan = len(buffers), Plan(None, None)
            buffers.append(Buffer(state, None))
        places.append(Place(buffer, plans.setdefault(plan, len(plans))))
    return CacheLayout(tuple(t for t, _ in tables), tuple(buffers), tuple(plans), tuple(places))


def _buffer_count(layers_by_window: Counter[int | None]) -> int:
    """The most buffers, and so the fewest tables, that waste little, and none in full layers."""
    counts = layers_by_window.values()
    return max(
        size
        for size in range(1, max(counts) + 1)
        if layers_by_window[None] % size == 0
        and sum(-count % size for count in counts) <= MAX_WASTE * sum(counts)
    )
