"""Builds the DFA of a pattern. Its states are the pattern's derivatives."""

import math
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from .patterns import (
    CODE_POINT_END,
    NOTHING,
    SURROGATES,
    Pattern,
    Ranges,
    class_boundaries,
    contains,
    merge,
    step,
)

# Derivatives that differ in form often merge into one state, so the search may exceed the limit
# on states by this factor.
EXPLORED_PER_STATE = 3


class State(NamedTuple):
    accepting: bool
    transitions: dict[Pattern, Ranges]  # target state -> the characters that lead to it


Dfa = dict[Pattern, State]  # the first key is the start state; empty if no string matches


def build_dfa(pattern: Pattern, max_states: int) -> Dfa | None:
    """Return a DFA with no dead states, or None if it would need more than `max_states`."""
    states = _explore(pattern, max_states * EXPLORED_PER_STATE)
    if states is None:
        return None
    states = _merge_equivalent(_without_dead_states(states))
    return states if len(states) <= max_states else None


def _explore(start: Pattern, limit: int) -> Dfa | None:
    states, queue = {start: State(start.nullable, {})}, [start]
    for pattern in queue:
        transitions = states[pattern].transitions
        for span in pairwise(sorted(class_boundaries(pattern) | {0, *SURROGATES, CODE_POINT_END})):
            if contains((SURROGATES,), span[0]):
                continue
            if (target := step(pattern, span[0])) is NOTHING:
                continue
            if target not in states:
                states[target] = State(target.nullable, {})
                queue.append(target)
            transitions[target] = (*transitions.get(target, ()), span)
        if len(queue) > limit:
            return None
    return states


def _without_dead_states(states: Dfa) -> Dfa:
    predecessors: dict[Pattern, set[Pattern]] = {pattern: set() for pattern in states}
    for pattern, state in states.items():
        for target in state.transitions:
            predecessors[target].add(pattern)
    found = [pattern for pattern in states if pattern.nullable]
    live = set(found)
    for pattern in found:
        found += predecessors[pattern] - live
        live |= predecessors[pattern]
    return {
        pattern: State(accepting, {t: ranges for t, ranges in transitions.items() if t in live})
        for pattern, (accepting, transitions) in states.items()
        if pattern in live
    }


def _merge_equivalent(states: Dfa) -> Dfa:
    """Merge states that have the same transitions and acceptance, until no two do.

    The result is nearly minimal, and this is far quicker than full minimisation.
    """
    while True:
        representative: dict[Pattern, Pattern] = {}
        first: dict[object, Pattern] = {}
        # Targets mostly come after their sources, so one backward pass finds most merges.
        for pattern in reversed(states):
            transitions = _redirect(states[pattern], representative).transitions
            signature = pattern.nullable, frozenset(transitions.items())
            representative[pattern] = first.setdefault(signature, pattern)
        states = {
            kept: _redirect(states[kept], representative)
            for kept in map(representative.__getitem__, states)
        }
        if len(states) == len(representative):
            return states


def _redirect(state: State, representative: dict[Pattern, Pattern]) -> State:
    transitions: dict[Pattern, Ranges] = {}
    for target, ranges in state.transitions.items():
        kept = representative.get(target, target)
        transitions[kept] = merge([*transitions.get(kept, ()), *ranges])
    return State(state.accepting, transitions)


def max_distances_to_accept(states: Dfa) -> tuple[float, float]:
    """Return the most characters that can be read before an accepting state is reached.

    The first value counts from the start state. The second counts from the character after any
    accepting state. Both are infinite if the non-accepting states contain a cycle.
    """
    graph = {
        pattern: [target for target in transitions if not target.nullable]
        for pattern, (accepting, transitions) in states.items()
        if not accepting
    }
    depths = dict.fromkeys(states, 0)
    try:
        for pattern in TopologicalSorter(graph).static_order():
            depths[pattern] = 1 + max((depths[target] for target in graph[pattern]), default=0)
    except CycleError:
        return math.inf, math.inf
    later = (depths[t] for state in states.values() if state.accepting for t in state.transitions)
    return depths[next(iter(states))], max(later, default=0)
