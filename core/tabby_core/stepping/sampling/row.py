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
        self._line_starts = np.arange(0, len(logits), self._width)[:, None]  # the last line may be short
        self._depth = len(self._line_starts)  # the most tokens in a column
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
        if self._depth == 1:  # each column is one token
            return columns
        if len(columns) > self._width // 16:  # it is then quicker to read the row from end to end
            return (self.logits >= logit).nonzero()[0]
        ids: Ids = (self._line_starts + columns).ravel()
        ids = ids[: ids.searchsorted(len(self.logits))]  # without those past the row's end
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

        The columns run a race. Each gets a speed, which is its weight over an exponential random number, and so is the
        fastest in proportion to its weight. That weight is between 1 and `depth` times its maximum's, which leaves only
        a few columns that can win and must be summed. The token is then drawn within the winner.

        A race also keeps a seed's reply steady. Logits round differently in a pass with drafts, and that changes the
        winner only in a close finish, while it would shift every boundary of a cumulative sum over the whole row.
        """
        peaks = self.weights(self._maxima, temperature)
        if self._depth == 1:
            return _draw_place(peaks, random)
        handicaps = random.standard_exponential(self._width)
        least_speeds = peaks / handicaps
        speed_to_beat = least_speeds[least_speeds.argmax()]
        columns = (least_speeds >= speed_to_beat / self._depth).nonzero()[0]
        ids = self._line_starts + columns  # these columns of the table
        weights = self.weights(self.logits.take(ids, mode="clip"), temperature)
        last_line_length = len(self.logits) - self._line_starts[-1, 0]
        weights[-1, columns.searchsorted(last_line_length) :] = 0  # past the row's end
        speeds = np.add.reduce(weights) / handicaps[columns]
        winner = speeds.argmax()
        line = _draw_place(weights[:, winner], random)
        return int(ids[line, winner])


def _draw_place(weights: Weights, random: np.random.Generator) -> int:
    """Return an index, with a probability in proportion to its weight."""
    ends = weights.astype(np.float64).cumsum()
    return int(ends.searchsorted(random.random() * ends[-1], "right"))


def places_of_largest(values: Logits, count: int) -> Ids:
    """Return where the `count` largest values are. Of equal values the first win, as they do in greedy sampling."""
    if count >= len(values):
        return np.arange(len(values))
    least = _nth_largest(values, count)
    places = (values >= least).nonzero()[0]
    if surplus := len(places) - count:
        ties = (values[places] == least).nonzero()[0]
        places = np.delete(places, ties[-surplus:])
    return places


def _nth_largest(values: Logits, count: int) -> float:
    return float(np.partition(values, -count)[-count])


def _column_maxima(logits: Logits, width: int) -> Logits:
    if len(logits) == width:
        return logits
    short_line_length = len(logits) % width
    short_line_start = len(logits) - short_line_length
    maxima: Logits = np.maximum.reduce(logits[:short_line_start].reshape(-1, width))
    np.maximum(maxima[:short_line_length], logits[short_line_start:], out=maxima[:short_line_length])
    return maxima
