"""A pattern as a deterministic automaton, whose states are the pattern's derivatives."""

import math
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from .patterns import END, NOTHING, SURROGATES, Pattern, Ranges, derive, edges, holds, merge

EXPLORED_PER_STATE = 3  # derivatives that differ in form often turn out to be one state


class State(NamedTuple):
    accepts: bool
    moves: dict[Pattern, Ranges]  # by the next state


Automaton = dict[Pattern, State]  # the start comes first; empty if nothing matches


def automaton(pattern: Pattern, most_states: int) -> Automaton | None:
    """It has no dead ends. None if it would need more states."""
    states = _explore(pattern, most_states * EXPLORED_PER_STATE)
    if states is None:
        return None
    states = _merge_twins(_without_dead_ends(states))
    return states if len(states) <= most_states else None


def _explore(start: Pattern, limit: int) -> Automaton | None:
    states, queue = {start: State(start.nullable, {})}, [start]
    for pattern in queue:
        moves = states[pattern].moves
        for span in pairwise(sorted(edges(pattern) | {0, *SURROGATES, END})):
            if holds((SURROGATES,), span[0]) or (target := derive(pattern, span[0])) is NOTHING:
                continue
            if target not in states:
                states[target] = State(target.nullable, {})
                queue.append(target)
            moves[target] = (*moves.get(target, ()), span)
        if len(queue) > limit:
            return None
    return states


def _without_dead_ends(states: Automaton) -> Automaton:
    sources: dict[Pattern, set[Pattern]] = {pattern: set() for pattern in states}
    for pattern, state in states.items():
        for target in state.moves:
            sources[target].add(pattern)
    found = [pattern for pattern in states if pattern.nullable]
    live = set(found)
    for pattern in found:
        found += sources[pattern] - live
        live |= sources[pattern]
    return {
        pattern: State(accepts, {t: ranges for t, ranges in moves.items() if t in live})
        for pattern, (accepts, moves) in states.items()
        if pattern in live
    }


def _merge_twins(states: Automaton) -> Automaton:
    """Merge states that make the same moves, until none do. Near minimal, and far quicker."""
    while True:
        twin: dict[Pattern, Pattern] = {}
        first: dict[object, Pattern] = {}
        for pattern in reversed(states):  # targets mostly lie later, so one pass does most of it
            moves = _redirect(states[pattern], twin).moves
            twin[pattern] = first.setdefault((pattern.nullable, frozenset(moves.items())), pattern)
        states = {kept: _redirect(states[kept], twin) for kept in map(twin.__getitem__, states)}
        if len(states) == len(twin):
            return states


def _redirect(state: State, twin: dict[Pattern, Pattern]) -> State:
    moves: dict[Pattern, Ranges] = {}
    for target, ranges in state.moves.items():
        kept = twin.get(target, target)
        moves[kept] = merge([*moves.get(kept, ()), *ranges])
    return State(state.accepts, moves)


def longest_detours(states: Automaton) -> tuple[float, float]:
    """The most characters before a text may first end, and from one such place to the next."""
    graph = {
        pattern: [target for target in moves if not target.nullable]
        for pattern, (accepts, moves) in states.items()
        if not accepts
    }
    depths = dict.fromkeys(states, 0)
    try:
        for pattern in TopologicalSorter(graph).static_order():
            depths[pattern] = 1 + max((depths[target] for target in graph[pattern]), default=0)
    except CycleError:
        return math.inf, math.inf
    later = (depths[t] for accepts, moves in states.values() if accepts for t in moves)
    return depths[next(iter(states))], max(later, default=0)
