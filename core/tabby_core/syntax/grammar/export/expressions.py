"""A grammar as a tree of expressions, which can be written out in more than one syntax.

The central operation is the derivative: `expression.after("a")` matches what may follow "a" in a match of
`expression`. It continues a grammar in the middle of a reply, and it turns intersections and complements, which GBNF
lacks, into automata. The functions at the end of this module build expressions. They simplify, and return the same
object for equal expressions, so that repeated derivatives come to an end.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast
from weakref import WeakValueDictionary

from tabby_core.runtime.worker_task import checkpoint

LAST_CODE_POINT = 0x10FFFF

Ranges = tuple[tuple[int, int], ...]  # sorted and disjoint, with both ends included
ExpressionT = TypeVar("ExpressionT", bound="Expression")


class Expression(ABC):
    """A set of texts. Expressions are compared by identity, and any thread may read them."""

    @cached_property
    def nullable(self) -> bool:
        """Whether the empty text matches."""
        return self._is_nullable()

    @cached_property
    def boundaries(self) -> frozenset[int]:
        """The code points at which the derivative may differ from that of the code point before."""
        return frozenset(self._boundaries())

    def after(self, text: str) -> Expression:
        """Return the expression for what may follow this text, which is `NOTHING` if no match begins with it."""
        expression = self
        for letter in text:
            known = expression._derivatives
            if letter not in known:
                checkpoint()
                known[letter] = expression._derive(letter)
            expression = known[letter]
        return expression

    @cached_property
    def _derivatives(self) -> dict[str, Expression]:
        return {}

    @abstractmethod
    def _is_nullable(self) -> bool: ...

    @abstractmethod
    def _boundaries(self) -> Iterable[int]: ...

    @abstractmethod
    def _derive(self, letter: str) -> Expression: ...


@dataclass(eq=False)
class Text(Expression):
    """One literal text."""

    text: str

    def _is_nullable(self) -> bool:
        return not self.text

    def _boundaries(self) -> Iterable[int]:
        return (ord(self.text[0]), ord(self.text[0]) + 1) if self.text else ()

    def _derive(self, letter: str) -> Expression:
        return literal(self.text[1:]) if self.text.startswith(letter) else NOTHING


@dataclass(eq=False)
class Letters(Expression):
    """One character out of these ranges."""

    ranges: Ranges

    def _is_nullable(self) -> bool:
        return False

    def _boundaries(self) -> Iterable[int]:
        return (point for low, high in self.ranges for point in (low, high + 1))

    def _derive(self, letter: str) -> Expression:
        return EMPTY if any(low <= ord(letter) <= high for low, high in self.ranges) else NOTHING


@dataclass(eq=False)
class Sequence(Expression):
    """A match of each part, one after the other."""

    parts: tuple[Expression, ...]

    def _is_nullable(self) -> bool:
        return all(part.nullable for part in self.parts)

    def _boundaries(self) -> Iterable[int]:
        return (point for index in self._first_parts() for point in self.parts[index].boundaries)

    def _derive(self, letter: str) -> Expression:
        parts = self.parts
        return choice(*(sequence(parts[index].after(letter), *parts[index + 1 :]) for index in self._first_parts()))

    def _first_parts(self) -> range:
        """Return the indexes of the parts in which the first character may lie."""
        for index, part in enumerate(self.parts):
            if not part.nullable:
                return range(index + 1)
        return range(len(self.parts))


@dataclass(eq=False)
class Choice(Expression):
    """A match of any one option."""

    options: tuple[Expression, ...]

    def _is_nullable(self) -> bool:
        return any(option.nullable for option in self.options)

    def _boundaries(self) -> Iterable[int]:
        return (point for option in self.options for point in option.boundaries)

    def _derive(self, letter: str) -> Expression:
        return choice(*(option.after(letter) for option in self.options))


@dataclass(eq=False)
class Repeat(Expression):
    """From `least` to `most` matches of the body. If `most` is None, there is no limit."""

    body: Expression
    least: int
    most: int | None

    def _is_nullable(self) -> bool:
        return self.least == 0 or self.body.nullable

    def _boundaries(self) -> Iterable[int]:
        return self.body.boundaries

    def _derive(self, letter: str) -> Expression:
        most = self.most - 1 if self.most else self.most
        return sequence(self.body.after(letter), repeat(self.body, max(self.least - 1, 0), most))


@dataclass(eq=False)
class Intersection(Expression):
    """A text that matches all of `required`, and does not match `excluded`. It occurs only within a lexeme."""

    required: tuple[Expression, ...]
    excluded: Expression

    def _is_nullable(self) -> bool:
        return all(part.nullable for part in self.required) and not self.excluded.nullable

    def _boundaries(self) -> Iterable[int]:
        return (point for part in (*self.required, self.excluded) for point in part.boundaries)

    def _derive(self, letter: str) -> Expression:
        return intersection(*(part.after(letter) for part in self.required), excluded=self.excluded.after(letter))


class _Wrapper(Expression):
    body: Expression

    def _is_nullable(self) -> bool:
        return self.body.nullable

    def _boundaries(self) -> Iterable[int]:
        return self.body.boundaries

    def _derive(self, letter: str) -> Expression:
        return self.body.after(letter)


@dataclass(eq=False)
class Lexeme(_Wrapper):
    """A regular expression that llguidance's lexer must match in one piece. GBNF makes no such distinction."""

    body: Expression

    def _derive(self, letter: str) -> Expression:
        return lexeme(self.body.after(letter))


@dataclass(eq=False)
class Verbatim(_Wrapper):
    """A part that llguidance gets in its own words: a `%json` schema, or a pattern that the body only approximates."""

    lark: str
    body: Expression


class Rule(_Wrapper):
    """A named part of a grammar. Its body is set after it is made, so that a rule may refer to itself."""

    def __init__(self) -> None:
        self.body = NOTHING


_instances: WeakValueDictionary[Hashable, Expression] = WeakValueDictionary()


def shared(key: Hashable, make: Callable[[], ExpressionT]) -> ExpressionT:
    """Return the one expression that has this key."""
    return cast("ExpressionT", _instances.get(key) or _instances.setdefault(key, make()))


def literal(text: str) -> Expression:
    return shared(text, lambda: Text(text))


def letters(ranges: Iterable[tuple[int, int]]) -> Expression:
    merged = merge(ranges)
    return shared((Letters, merged), lambda: Letters(merged)) if merged else NOTHING


def sequence(*parts: Expression) -> Expression:
    flat = tuple(item for part in parts for item in (part.parts if type(part) is Sequence else (part,)))
    flat = tuple(part for part in flat if part is not EMPTY)
    if NOTHING in flat:
        return NOTHING
    if not flat:
        return EMPTY
    return flat[0] if len(flat) == 1 else shared((Sequence, flat), lambda: Sequence(flat))


def choice(*options: Expression) -> Expression:
    flat = dict.fromkeys(item for one in options for item in (one.options if type(one) is Choice else (one,)))
    if ANY_TEXT in flat:
        return ANY_TEXT
    return next(iter(flat)) if len(flat) == 1 else shared((Choice, frozenset(flat)), lambda: Choice(tuple(flat)))


def repeat(body: Expression, least: int = 0, most: int | None = None) -> Expression:
    if body is NOTHING:
        return NOTHING if least else EMPTY
    if most == 0 or body is EMPTY:
        return EMPTY
    return body if least == most == 1 else shared((Repeat, body, least, most), lambda: Repeat(body, least, most))


def optional(body: Expression) -> Expression:
    return repeat(body, 0, 1)


def intersection(*required: Expression, excluded: Expression | None = None) -> Expression:
    """Return the texts that match all of `required` and not `excluded`. Nested intersections are merged into one."""
    flat: list[Expression] = []
    exclusions = [excluded or NOTHING]
    for part in required:
        if type(part) is Intersection:
            flat += part.required
            exclusions.append(part.excluded)
        else:
            flat.append(part)
    all_excluded = choice(*exclusions)
    parts = tuple(part for part in dict.fromkeys(flat) if part is not ANY_TEXT) or (ANY_TEXT,)
    if NOTHING in parts or all_excluded is ANY_TEXT:
        return NOTHING
    if len(parts) == 1 and all_excluded is NOTHING:
        return parts[0]
    return shared((Intersection, frozenset(parts), all_excluded), lambda: Intersection(parts, all_excluded))


def lexeme(*parts: Expression) -> Expression:
    body = sequence(*parts)
    return body if body is EMPTY or body is NOTHING else shared((Lexeme, body), lambda: Lexeme(body))


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the ranges in order, with those that overlap or touch joined."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            last_low, last_high = merged.pop()
            low, high = last_low, max(high, last_high)
        merged.append((low, high))
    return tuple(merged)


def other_than(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the ranges of all other code points."""
    edges = [-1, *(point for pair in merge(ranges) for point in pair), LAST_CODE_POINT + 1]
    return tuple((low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True) if high - low > 1)


NOTHING: Expression = shared((Choice, frozenset()), lambda: Choice(()))  # no text matches it
EMPTY = literal("")  # only the empty text matches it
ANY_LETTER = letters([(0, LAST_CODE_POINT)])
ANY_TEXT = repeat(ANY_LETTER)
