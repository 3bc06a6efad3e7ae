"""The JSON texts of a constrained string or number.

llguidance compiles such a schema by itself, where a grammar says `%json`. Other engines need it spelled out.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from tabby_core.api import JsonObject
from tabby_core.syntax.grammar.export.automata import unless_impossible
from tabby_core.syntax.grammar.export.expressions import (
    ANY_LETTER,
    EMPTY,
    NOTHING,
    Choice,
    Expression,
    Letters,
    Repeat,
    Sequence,
    Text,
    Verbatim,
    choice,
    intersection,
    letters,
    literal,
    optional,
    other_than,
    repeat,
    sequence,
    shared,
)
from tabby_core.syntax.grammar.export.regexes import regex
from tabby_core.syntax.grammar.patterns import search_pattern

MAX_MODULUS = 100  # a larger `multipleOf` is left to the check of the finished call, unless it is a power of ten

_ESCAPED = '"\\\b\f\n\r\t'
_DIGITS = "0123456789"


def json_scalar(schema: JsonObject) -> Expression:
    """Return the JSON texts that fit a schema of one string or number, as `scalars.leaf` writes it."""
    if schema["type"] == "string":
        return _string(schema)
    zero = regex(r"0(\.0*)?")
    negative = intersection(_magnitudes(schema, sign=-1), excluded=zero)
    return choice(unless_impossible(_magnitudes(schema, sign=1)), sequence(literal("-"), unless_impossible(negative)))


def _string(schema: JsonObject) -> Expression:
    patterns = [part["pattern"] for part in (schema, *schema.get("allOf", ())) if "pattern" in part]
    # `search_pattern` returns a Lark terminal, which has a slash at each end.
    required = [regex(search_pattern(pattern)[1:-1]) for pattern in patterns]
    if "minLength" in schema or "maxLength" in schema or not required:
        required.append(repeat(ANY_LETTER, schema.get("minLength", 0), schema.get("maxLength")))
    return sequence(literal('"'), intersection(*map(_escaped, required)), literal('"'))


def _escaped(text: Expression) -> Expression:
    """Return the same texts as they stand in a JSON string."""
    match text:
        case Text():
            return literal(json.dumps(text.text, ensure_ascii=False)[1:-1])
        case Letters():  # one of a class: those of its letters that need no escape, and the escapes of the others
            need_escapes = [(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))]
            plain = other_than([*other_than(text.ranges), *need_escapes])
            escapable = (mark for mark in _ESCAPED if text.after(mark) is EMPTY)
            return choice(letters(plain), *(_escaped(literal(mark)) for mark in escapable))
        case Sequence():
            return sequence(*map(_escaped, text.parts))
        case Choice():
            return choice(*map(_escaped, text.options))
        case Repeat():
            return repeat(_escaped(text.body), text.least, text.most)
    assert isinstance(text, Verbatim)
    return _escaped(text.body)


def _magnitudes(schema: JsonObject, sign: int) -> Expression:
    """Return the digits of the valid numbers that have this sign."""
    fraction = r"(\.[0-9]{1,15})?" if schema["type"] == "number" else ""  # with more digits, a float may round
    more_digits = "*" if "multipleOf" in schema else "{0,39}"  # a count would multiply the automaton's states
    required = [regex(f"(0|[1-9][0-9]{more_digits}){fraction}")]
    excluded: list[Expression] = []
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if key in schema:
            bound = Decimal(str(schema[key])) * sign
            is_maximum = "maximum" in key.lower()
            is_exclusive = key.startswith("exclusive")
            # The digits of a negative number are bounded from above by its minimum: x >= -5 means digits <= 5.
            is_upper = is_maximum if sign > 0 else not is_maximum
            if is_upper:
                required.append(_below(bound, or_equal=not is_exclusive))
            else:
                excluded.append(_below(bound, or_equal=is_exclusive))
    if "multipleOf" in schema:
        required.append(_multiples(Decimal(str(schema["multipleOf"]))))
    return intersection(*required, excluded=choice(*excluded))


def _below(bound: Decimal, *, or_equal: bool) -> Expression:
    """Return the numbers without a sign that are less than the bound, by comparing digit with digit."""
    if bound < 0:
        return NOTHING
    whole, _, fraction = f"{abs(bound):f}".partition(".")
    fraction = fraction.rstrip("0")
    digit, any_fraction = regex("[0-9]"), regex(r"(\.[0-9]*)?")
    # For the bound 52.31, these are: fewer digits (7), a smaller digit before the point (49, 51), a smaller one after
    # it (52.2, 52.30), and an earlier end (52, 52.3).
    options = [sequence(repeat(digit, 1, len(whole) - 1), any_fraction)] if len(whole) > 1 else []
    for index in range(len(whole)):
        digits_left = len(whole) - index - 1
        options.append(sequence(_smaller_at(whole, index), repeat(digit, digits_left, digits_left), any_fraction))
    for index in range(len(fraction)):
        options.append(sequence(literal(f"{whole}."), _smaller_at(fraction, index), repeat(digit)))
        options.append(literal(f"{whole}.{fraction[:index]}".removesuffix(".")))
    if or_equal:
        decimals = sequence(literal(f".{fraction}"), repeat(literal("0")))
        options.append(sequence(literal(whole), decimals if fraction else optional(decimals)))
    return choice(*options)


def _smaller_at(digits: str, index: int) -> Expression:
    """Return the beginnings that are equal to these digits before the index, and smaller at it."""
    return sequence(literal(digits[:index]), choice(*map(literal, _DIGITS[: int(digits[index])])))


def _multiples(step: Decimal) -> Expression:
    """Return the numbers without a sign that are multiples of the step, or all if that needs too many states."""
    whole, _, fraction = f"{step.normalize():f}".partition(".")
    if not fraction and whole.rstrip("0") == "1":  # a multiple of 1, 10, 100... ends with as many zeros
        return regex(rf"(0|[0-9]*{whole[1:]})(\.0+)?")
    modulus = int(whole + fraction)
    if modulus > MAX_MODULUS:
        return regex("[0-9.]*")
    return _multiple(modulus, remainder=0, places=len(fraction), in_fraction=False)


def _multiple(modulus: int, remainder: int, places: int, *, in_fraction: bool) -> Expression:
    state = (modulus, remainder, places, in_fraction)
    return shared((_Multiple, state), lambda: _Multiple(*state))


@dataclass(eq=False)
class _Multiple(Expression):
    """The digits that complete a multiple of `modulus`, once the decimal point is moved right by `places`."""

    modulus: int
    remainder: int  # of the digits so far
    places: int  # how many more digits after the point count; any later ones must be zeros
    in_fraction: bool  # the point has been read

    def _is_nullable(self) -> bool:
        return bool(self.remainder * 10**self.places % self.modulus == 0)

    def _boundaries(self) -> Iterable[int]:
        return range(ord("."), ord("9") + 2)

    def _derive(self, letter: str) -> Expression:
        if letter == ".":
            return _multiple(self.modulus, self.remainder, self.places, in_fraction=True)
        if self.in_fraction and not self.places:
            return self if letter == "0" else NOTHING
        if letter not in _DIGITS:
            return NOTHING
        remainder = (self.remainder * 10 + int(letter)) % self.modulus
        places = self.places - 1 if self.in_fraction else self.places
        return _multiple(self.modulus, remainder, places, in_fraction=self.in_fraction)
