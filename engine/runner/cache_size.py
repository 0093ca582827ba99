"""Shares the cache's memory among its pools: those of pages, and that of recurrent state."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ..limits import ENTRIES_PER_REQUEST, Table, pages_by_pool

MIN_ENTRIES = 2  # a sequence reads a snapshot while it writes its own entry


class CacheCosts(NamedTuple):
    """Sizes are bytes on one device."""

    tables: tuple[Table, ...]
    page_size: int
    page_bytes: tuple[int, ...]  # of one page of each pool
    entry_bytes: int  # of one entry of recurrent state, or 0 if the model has none
    token_bytes: int  # of one token in every paged layer

    def tokens_in(self, pools: Sequence[int]) -> int:
        return _bytes(pools, self.page_bytes) // self.token_bytes if self.token_bytes else 0


def join_costs(each: Sequence[CacheCosts]) -> CacheCosts:
    """The costs of holding every token in all these caches. Their pools stay apart, in order."""
    tables, page_bytes = [], []
    for costs in each:
        tables += [table._replace(pool=table.pool + len(page_bytes)) for table in costs.tables]
        page_bytes += costs.page_bytes
    return CacheCosts(
        *(tuple(tables), each[0].page_size, tuple(page_bytes)),
        entry_bytes=sum(costs.entry_bytes for costs in each),
        token_bytes=sum(costs.token_bytes for costs in each),
    )


class CacheSize(NamedTuple):
    pools: tuple[int, ...]
    entries: int
    context: int  # the longest sequence that fits alone
    bytes: int  # with the reserved pages and the reserved entry


def size_cache(
    costs: CacheCosts,
    budget: int,
    *,
    tokens: int | None,
    context: int,
    promised: bool,
    longest: int,
    slots: int,
    chunk: int,
    drafts: int = 0,
) -> CacheSize:
    """Fill `budget`, or give the pages the room of `tokens` in every layer. It may be exceeded.

    A `promised` context, or as much of it as fits, comes before the number of requests, and so does
    one whole window. No pool gets more than `slots` requests of the `longest` context can use.
    A recurrent state has entries for the `drafts` of one request at least.
    """
    tables, page_size, paged = costs.tables, costs.page_size, len(costs.page_bytes)
    units = [*costs.page_bytes, *[costs.entry_bytes] * bool(costs.entry_bytes)]

    def needs(length: int, entries: int, step: int = chunk) -> list[int]:
        return [*pages_by_pool(tables, length, step, page_size), entries][: len(units)]

    # Short and long requests fill the pools in different ratios. Each pool is weighted by the
    # largest share that it has in either, so that no length is served much worse than another.
    shares = [_shares(needs(length, 1, step=1), units) for length in (1, context)]
    weights = [max(each) for each in zip(*shares, strict=True)]
    ceilings = [slots * need for need in needs(longest, ENTRIES_PER_REQUEST + drafts, step=longest)]
    fewest = MIN_ENTRIES + drafts
    floors = needs(1, fewest)
    if tokens:
        pages = -(-tokens // page_size)
        floors[:paged] = needs(min(context, pages * page_size), 0)[:paged]
        asked = pages * page_size * costs.token_bytes
        floors[:paged] = ceilings[:paged] = _fill(
            asked, units[:paged], weights[:paged], floors[:paged], [asked] * paged
        )
    else:
        first = max([1, *(table.window + chunk + page_size for table in tables if table.window)])
        lengths = range(2, (context if promised else min(context, first)) + 1)
        room = budget - sum(units)
        length = 1 + bisect_right(lengths, room, key=lambda n: _bytes(needs(n, fewest), units))
        floors = needs(length, fewest)
    counts = _fill(budget - sum(units), units, weights, floors, ceilings)

    def overflows(length: int) -> bool:
        return any(need > count for need, count in zip(needs(length, 0), counts, strict=True))

    fitting = bisect_right(range(1, context + 1), False, key=overflows)
    total = _bytes(counts, units) + sum(units)
    return CacheSize(tuple(counts[:paged]), sum(counts[paged:]), fitting, total)


def _bytes(counts: Sequence[int], units: Sequence[int]) -> int:
    return sum(count * unit for count, unit in zip(counts, units, strict=True))


def _shares(counts: Sequence[int], units: Sequence[int]) -> list[float]:
    return [count * unit / _bytes(counts, units) for count, unit in zip(counts, units, strict=True)]


def _fill(
    budget: int, units: list[int], weights: list[float], floors: list[int], ceilings: list[int]
) -> list[int]:
    """The largest counts that fit `budget`, with bytes in the ratio of `weights`, within bounds."""

    def counts(scale: int) -> list[int]:
        return [
            max(floor, min(ceiling, int(scale * weight) // unit))
            for unit, weight, floor, ceiling in zip(units, weights, floors, ceilings, strict=True)
        ]

    return counts(bisect_right(range(1, 2**62), budget, key=lambda s: _bytes(counts(s), units)))
