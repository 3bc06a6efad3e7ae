"""Turns a regular expression into a deterministic automaton, whose states are the expression's derivatives."""

from collections import defaultdict, deque
from itertools import pairwise

from tabby_core.syntax.grammar.export.expressions import LAST_CODE_POINT, NOTHING, Expression, Ranges, merge
from tabby_core.syntax.grammar.rules import GrammarTooLargeError

MAX_STATES = 1500

Automaton = dict[Expression, dict[Expression, Ranges]]  # for each state, the letters that lead to each next state


def automaton(start: Expression) -> Automaton:
    """Return the states from which a match can be reached. A state accepts if it is nullable."""
    states: Automaton = {}
    waiting = [start]
    while waiting:
        state = waiting.pop()
        if state in states:
            continue
        if len(states) == MAX_STATES:
            raise GrammarTooLargeError(f"one of its values needs more than {MAX_STATES} states")
        states[state] = _moves(state)
        waiting += states[state]
    return _without_dead_ends(states)


def unless_impossible(start: Expression) -> Expression:
    """Return the expression, or `NOTHING` if a search shows that no text matches it."""
    seen = {start}
    waiting = deque([start])
    while waiting:
        state = waiting.popleft()
        if state.nullable or len(seen) > MAX_STATES:
            return start
        new_states = _moves(state).keys() - seen
        waiting += new_states
        seen |= new_states
    return NOTHING


def _moves(state: Expression) -> dict[Expression, Ranges]:
    """Return the letters that lead to each next state. All letters between two boundaries lead to the same one."""
    moves = defaultdict(list)
    for low, end in pairwise(sorted(state.boundaries | {0, LAST_CODE_POINT + 1})):
        moves[state.after(chr(low))].append((low, end - 1))
    return {target: merge(ranges) for target, ranges in moves.items() if target is not NOTHING}


def _without_dead_ends(states: Automaton) -> Automaton:
    """Drop the states that lead to no match. An engine would let the model walk there, and then allow no token."""
    sources = defaultdict(list)
    for state, moves in states.items():
        for target in moves:
            sources[target].append(state)
    alive: set[Expression] = set()
    waiting = [state for state in states if state.nullable]
    while waiting:
        if (state := waiting.pop()) not in alive:
            alive.add(state)
            waiting += sources[state]
    return {
        state: {target: ranges for target, ranges in moves.items() if target in alive}
        for state, moves in states.items()
        if state in alive
    }
