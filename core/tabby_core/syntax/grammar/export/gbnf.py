"""Writes a grammar in GBNF, for llama-server and for xgrammar, which is the default of vLLM and SGLang.

Both match a special token by its text. GBNF has no intersection or complement, so those become automata, with one rule
for each state. Where a count is too large for that or for llama-server, the bound is left out.
"""

from collections import deque

from cachetools import LRUCache

from tabby_core.runtime.cache_scope import scoped_cache
from tabby_core.syntax.grammar.export.automata import MAX_STATES, Automaton, automaton
from tabby_core.syntax.grammar.export.expressions import (
    Choice,
    Expression,
    Intersection,
    Letters,
    Lexeme,
    Ranges,
    Repeat,
    Rule,
    Sequence,
    Text,
    Verbatim,
    choice,
    intersection,
    other_than,
    repeat,
    sequence,
)
from tabby_core.syntax.grammar.rules import MAX_RULES, GrammarTooLargeError

MAX_COUNT = 1000  # llama-server refuses a rule that repeats something 2,000 times

_SMALL_COUNT = 16
_SURROGATES = (0xD800, 0xDFFF)
_NO_MATCH = r"[\U0010FFFF]"  # GBNF cannot say that nothing matches, and no model writes this code point


def write_gbnf(start: Expression) -> str:
    return _Writer().write(start)


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Expression, str] = {}
        self._states: dict[Expression, str] = {}
        self._unwritten: deque[Expression] = deque()

    def write(self, start: Expression) -> str:
        root = f"root ::= {self._inline(start)}"
        while self._unwritten:
            expression = self._unwritten.popleft()
            body = expression.body if isinstance(expression, Rule) else expression
            self._lines.append(f"{self._names[expression]} ::= {self._inline(body)}")
            if len(self._lines) > MAX_RULES:
                raise GrammarTooLargeError(f"it needs more than {MAX_RULES} rules")
        return "\n".join([root, *self._lines]) + "\n"

    def _inline(self, expression: Expression) -> str:
        """Write an expression as the right side of a rule."""
        match expression:
            case Choice(options):
                return " | ".join(map(self._inline, options)) or _NO_MATCH
            case Sequence(parts):
                return " ".join(self._inline(part) if type(part) is Repeat else self._atom(part) for part in parts)
            case Repeat(body, least, most) if most is not None or not body.nullable:
                most = None if most is None or most > MAX_COUNT else most
                counts = f"{{{min(least, MAX_COUNT)},{most or ''}}}"
                return self._atom(body) + {"{0,1}": "?", "{0,}": "*", "{1,}": "+"}.get(counts, counts)
            case Repeat() | Intersection():  # llama-server takes a loop over the empty text for left recursion
                return self._automaton(expression)
        return self._atom(expression)

    def _atom(self, expression: Expression) -> str:
        """Write an expression as one symbol. A compound one gets a name, and `write` defines its rule later."""
        match expression:
            case Text(text):
                return '"' + "".join(_escape(ord(letter), '"\\') for letter in text) + '"'
            case Letters(ranges):
                return _class(ranges)
            case Lexeme(body) | Verbatim(_, body):
                return self._atom(body)
        if expression not in self._names:
            self._names[expression] = f"r{len(self._names)}"
            self._unwritten.append(expression)
        return self._names[expression]

    def _automaton(self, expression: Expression) -> str:
        """Write a rule for each state of the expression's automaton that has none yet, and return the first's name."""
        states = _bounded_automaton(expression)  # {state: {next state: letters}}; a state is what is left to match
        new = [state for state in states if state not in self._states]
        self._states.update({state: f"s{number}" for number, state in enumerate(new, len(self._states))})
        for state in new:
            moves = states[state]
            options = [f"{_class(ranges)} {self._states[end]}" for end, ranges in moves.items() if end is not state]
            if state.nullable:
                options.append('""')  # the text may end here
            body = " | ".join(options)
            # Engines follow a repeated class much faster than a rule that refers to itself.
            looped = f"{_class(moves[state])}* ({body})" if state in moves else body
            self._lines.append(f"{self._states[state]} ::= {looped}")
        return self._states[next(iter(states))] if states else _NO_MATCH


# The cache is bounded by the number of states, and an entry itself counts as 20 of them.
@scoped_cache(LRUCache(10 * MAX_STATES, getsizeof=lambda states: len(states) + 20), key=lambda expression: expression)
def _bounded_automaton(expression: Expression) -> Automaton:
    try:
        return automaton(expression)
    except GrammarTooLargeError:
        return automaton(_without_large_counts(expression))


def _without_large_counts(expression: Expression) -> Expression:
    """Return a looser expression with fewer states: large upper counts go, and large lower ones shrink."""
    match expression:
        case Repeat(body, least, most):
            most = None if most is None or most > _SMALL_COUNT else most
            return repeat(_without_large_counts(body), min(least, _SMALL_COUNT), most)
        case Sequence(parts):
            return sequence(*map(_without_large_counts, parts))
        case Choice(options):
            return choice(*map(_without_large_counts, options))
        case Intersection(required, excluded):
            # What is excluded stays as it is, since loosening it would forbid valid text.
            return intersection(*map(_without_large_counts, required), excluded=excluded)
    return expression


def _class(ranges: Ranges) -> str:
    others = other_than(ranges)
    if others and all(high < 0x80 for _, high in others):  # xgrammar negates only ASCII
        return f"[^{_spell(others)}]"
    return f"[{_spell(other_than([*others, _SURROGATES]))}]"


def _spell(ranges: Ranges) -> str:
    return "".join("-".join(_escape(point, "[]^-\\") for point in dict.fromkeys(pair)) for pair in ranges)


def _escape(point: int, special: str) -> str:
    if 0x20 <= point < 0x7F and chr(point) not in special:
        return chr(point)
    return rf"\u{point:04X}" if point <= 0xFFFF else rf"\U{point:08X}"
