"""Cuts the layers into consecutive groups, each of which runs as one program."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ..architecture import LayerKind
from .cache_layout import CacheLayout

# For each layer of a group: its kind, and which of the group's buffers and plans are its own.
Wiring = tuple[tuple[LayerKind, int, int], ...]


class LayerGroup(NamedTuple):
    layers: range
    buffers: list[int]  # those of the cache that its program is passed, each once
    plans: list[int]
    wiring: Wiring

    def select(self, caches: list[Any], plans: list[Any]) -> tuple[list[Any], list[Any]]:
        return [caches[index] for index in self.buffers], [plans[index] for index in self.plans]

    def put_back(self, caches: list[Any], written: list[Any]) -> list[Any]:
        caches = list(caches)
        for index, arrays in zip(self.buffers, written, strict=True):
            caches[index] = arrays
        return caches


def fewest_groups(
    kinds: Sequence[LayerKind], cache: CacheLayout, cuts: Sequence[int] = ()
) -> list[LayerGroup]:
    spans = _spans(len(kinds), len(kinds), cuts)
    return [_group(kinds, cache, layers, merge_plans=True) for layers in spans]


def group_layers(
    kinds: Sequence[LayerKind], cache: CacheLayout, cuts: Sequence[int] = ()
) -> list[LayerGroup]:
    """Groups that are wired alike share a program. A group starts at each layer in `cuts`.

    Compile time grows with the layers in distinct programs, and dispatch time with the number of
    groups, so their sum is minimised.
    """
    # Where several tables have one window, which neighbours share a plan varies down the stack.
    merge_plans = len(set(cache.tables)) == len(cache.tables)

    def cost(groups: list[LayerGroup]) -> int:
        return sum(map(len, {group.wiring for group in groups})) + len(groups)

    options = (
        [_group(kinds, cache, layers, merge_plans) for layers in _spans(len(kinds), size, cuts)]
        for size in range(1, len(kinds) + 1)
    )
    return min(options, key=cost)


def _spans(count: int, size: int, cuts: Sequence[int]) -> list[range]:
    return [range(*pair) for pair in pairwise(sorted({*range(0, count, size), *cuts, count}))]


def _group(
    kinds: Sequence[LayerKind], cache: CacheLayout, layers: range, merge_plans: bool
) -> LayerGroup:
    places = [cache.places[layer] for layer in layers]
    buffers = list(dict.fromkeys(place.buffer for place in places))
    plans = [place.plan for place in places]
    plans = list(dict.fromkeys(plans)) if merge_plans else plans
    wiring = tuple(
        (kinds[layer], buffers.index(buffer), plans.index(plan) if merge_plans else nth)
        for nth, (layer, (buffer, plan)) in enumerate(zip(layers, places, strict=True))
    )
    return LayerGroup(layers, buffers, plans, wiring)
