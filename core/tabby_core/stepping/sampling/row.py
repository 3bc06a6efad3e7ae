"""Draws from a row of logits, and finds its likeliest tokens, after a single pass over it.

The row is read as a table, in which token `i` stands in column `i % COLUMNS`. The one pass finds the largest logit of
each column, which takes a tenth of the time of an `exp` for each token. Those maxima then say which few columns to
look into.
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tabby_core.stepping.runner import Logits

Ids = NDArray[np.intp]  # always in ascending order, so that a seed's reply does not depend on how numpy sorts
Weights = NDArray[np.float32]

COLUMNS = 2000

_LOWEST_LOGIT = float(np.finfo(np.float32).min)
_LOWEST_TEMPERATURE = float(np.finfo(np.float32).tiny)
_LOWEST_SCORE = -80.0  # a lower one has a subnormal weight, which is slow to compute and adds nothing to a sum


class Row:
    """Logits at a temperature. A token's score is the log of its weight, and the best token has a weight of 1.

    Only `best` means anything unless it is finite. The caller must let numpy overflow without a warning.
    """

    def __init__(self, logits: Logits, temperature: float = 1.0) -> None:
        self.logits = logits
        self.temperature = temperature
        self._width = min(COLUMNS, len(logits))
        self._depth = -(-len(logits) // self._width)  # the table's last line may be short
        self._maxima = _column_maxima(logits, self._width)
        self.best = float(self._maxima[self._maxima.argmax()])  # a NaN counts as the largest

    def scores(self, logits: Logits, temperature: float | None = None) -> Logits:
        scores = logits - self.best
        if (temperature := temperature or self.temperature) != 1:
            scores /= max(temperature, _LOWEST_TEMPERATURE)
        return scores

    def weights(self, logits: Logits, temperature: float | None = None) -> Weights:
        return np.exp(self.scores(logits, temperature))

    @cached_property
    def all_scores(self) -> Logits:
        """The score of each token, but none so low that sums over them would be slow or not a number."""
        scores = self.scores(self.logits)
        return scores.clip(_LOWEST_SCORE, 0, out=scores)

    @cached_property
    def all_weights(self) -> Weights:
        return np.exp(self.all_scores)

    @cached_property
    def total(self) -> float:
        """The weight of all tokens. It is costly, so see first whether `least_total` will do."""
        return float(self.all_weights.sum())

    @property
    def least_total(self) -> float:
        """A lower bound for `total`, which is close to it unless the row is flat."""
        return float(self.weights(self._maxima).sum())

    def reaching(self, logit: float) -> Ids:
        """Return the tokens that have at least this logit. Those with `-inf` are never among them."""
        logit = max(logit, _LOWEST_LOGIT)
        columns = (self._maxima >= logit).nonzero()[0]
        if self._depth == 1:
            return columns
        if len(columns) > self._width // 16:  # it is then quicker to read the row from end to end
            return (self.logits >= logit).nonzero()[0]
        ids: Ids = (np.arange(0, len(self.logits), self._width)[:, None] + columns).ravel()
        ids = ids[: ids.searchsorted(len(self.logits))]
        return ids[self.logits[ids] >= logit]

    def reaching_score(self, score: float) -> Ids:
        return self.reaching(self.best + score * self.temperature)

    def largest(self, count: int) -> Ids:
        """Return the `count` likeliest tokens, or all that are possible if those are fewer."""
        # Each column has a token that reaches its maximum, so at least `count` tokens reach the `count`-th of these.
        ids = self.reaching(_nth_largest(self._maxima, count) if count <= self._width else -math.inf)
        return ids[places_of_largest(self.logits[ids], count)]

    def draw(self, random: np.random.Generator, temperature: float) -> int:
        """Return a token with a probability that follows its weight at this temperature.

        This is rejection sampling. A try picks a column by the weight of its maximum, and any token in that column. It
        succeeds with the ratio of that token's weight to the maximum's. One try in `depth` picks the maximum itself, so
        a batch of a few times that many nearly always has a success, however peaked or flat the row is.
        """
        ceilings = self.weights(self._maxima, temperature)
        ends = ceilings.astype(np.float64).cumsum()
        if self._depth == 1:
            return int(ends.searchsorted(random.random() * ends[-1], "right"))
        while True:
            across, down, luck = random.random((3, 3 * self._depth))
            columns = ends.searchsorted(across * ends[-1], "right")
            ids = (down * self._depth).astype(np.intp) * self._width + columns
            succeeds = luck * ceilings[columns] < self.weights(self.logits.take(ids, mode="clip"), temperature)
            for token in ids[succeeds].tolist():
                if token < len(self.logits):
                    return int(token)


def places_of_largest(values: Logits, count: int) -> Ids:
    """Return where the `count` largest values are. Of equal values the first win, as they do in greedy sampling."""
    if count >= len(values):
        return np.arange(len(values))
    least = _nth_largest(values, count)
    places = (values >= least).nonzero()[0]
    if surplus := len(places) - count:
        places = np.delete(places, (values[places] == least).nonzero()[0][-surplus:])
    return places


def _nth_largest(values: Logits, count: int) -> float:
    return float(np.partition(values, -count)[-count])


def _column_maxima(logits: Logits, width: int) -> Logits:
    if len(logits) == width:
        return logits
    rest = len(logits) % width
    maxima: Logits = np.maximum.reduce(logits[: len(logits) - rest].reshape(-1, width))
    np.maximum(maxima[:rest], logits[len(logits) - rest :], out=maxima[:rest])
    return maxima
