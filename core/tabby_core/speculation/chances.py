"""Learns how often a copied token is right, from every proposal, whether or not an engine verified it."""

from bisect import bisect_right
from functools import cache
from typing import Literal, NamedTuple

from tabby_core.speculation.sources import Kind

# A copy goes on more surely the longer it has been right. These are the bounds between classes of that length, in
# bytes, and a first guess for each class.
_LENGTHS = (6, 10, 16, 32, 64, 160)
_FIRST_GUESSES = (0.12, 0.25, 0.45, 0.65, 0.8, 0.92, 0.97)
_FIRST_GUESSES_FOR_PROMPT = (0.15, 0.35, 0.6, 0.82, 0.92, 0.97, 0.985)  # a model copies that more faithfully
_HIGHEST_CHANCE = 0.99  # a copy that has been perfect so far is usually on its way to a change
# A guess weighs as much as this many observations. Where misses are rare it weighs more, or one would overturn it.
_WEIGHT_OF_FIRST_GUESS = 10
# Older observations fade once a rate rests on this many times the weight of its first guess.
_MEMORY_OF_SCOPE = 30
_MEMORY_OF_JOB = 6
_FIRST_GUESS_AT_A_FORK = 0.4

# What makes a token less likely than the length of its match suggests:
# - "value": it begins a value, in which calls and records that are alike up to here usually differ;
# - "next call": it begins another call, where the reply may just as well end;
# - "split": the model has just written the copied text with another token, as it does when it changes a word's end.
Doubt = Literal["value", "next call", "split"]


class Situation(NamedTuple):
    """All that is known of a drafted token that bears on its chance."""

    kind: Kind
    length_class: int
    doubt: Doubt | None

    @classmethod
    def of(cls, kind: Kind, matched_bytes: int, doubt: Doubt | None) -> "Situation":
        return cls(kind, bisect_right(_LENGTHS, matched_bytes), doubt)


class AcceptanceRates:
    """The share of drafted tokens that were right, in each situation. The engine's thread uses it.

    The jobs of one cache scope share one. Each job has another, which starts from that one and soon follows the job,
    because one reply copies faithfully where another changes every line.
    """

    def __init__(self, of_scope: "AcceptanceRates | None" = None) -> None:
        self._of_scope = of_scope
        self._rates: dict[Situation, tuple[float, int]] = {}  # each rate, and the observations that it rests on

    def chance(self, situation: Situation) -> float:
        """Return the probability that a token is right, if those before it in the draft are."""
        return min(self._rate(situation)[0], _HIGHEST_CHANCE)

    def record(self, situation: Situation, was_right: bool) -> None:
        """Move the situation's rate towards this outcome, as a running mean whose weight has a cap."""
        rate, weight = self._rate(situation)
        memory = (_MEMORY_OF_JOB if self._of_scope else _MEMORY_OF_SCOPE) * _first_guess(situation)[1]
        self._rates[situation] = rate + (was_right - rate) / (weight + 1), min(weight + 1, memory)
        if self._of_scope:
            self._of_scope.record(situation, was_right)

    def _rate(self, situation: Situation) -> tuple[float, int]:
        if known := self._rates.get(situation):
            return known
        guess, weight = _first_guess(situation)
        return (self._of_scope.chance(situation) if self._of_scope else guess), weight


@cache
def _first_guess(situation: Situation) -> tuple[float, int]:
    """Return a token's chance before anything has been learned, and the weight of that guess."""
    guess = (_FIRST_GUESSES_FOR_PROMPT if situation.kind == "prompt" else _FIRST_GUESSES)[situation.length_class]
    if situation.doubt in ("next call", "split"):
        guess = min(guess, _FIRST_GUESS_AT_A_FORK)
    elif situation.kind == "syntax":  # a call's markup is predictable even after a short match
        guess = max(guess, 0.9 if situation.length_class else 0.6)
    elif situation.doubt == "value" and situation.length_class < len(_LENGTHS):  # in any but the longest class
        guess /= 2
    return guess, max(_WEIGHT_OF_FIRST_GUESS, round(1 / (1 - guess)))
