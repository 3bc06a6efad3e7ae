"""Learns what a forward pass costs on this machine, by its number of rows.

Three things make a single time misleading. The first passes of a size may compile kernels. Any pass may be disturbed by
another program. And all passes slow down together, as the context grows or the machine gets busy. So a size's cost is
kept as a multiple of a plain pass at the same moment, and is the median of several. A size that looks too costly is not
run, so a wrong cost would never be corrected. Each cost therefore expires, and sooner if it rests on few times.

A size is a number of rows, one for each token in the pass. A plain pass has no drafted tokens, and the pace is the
seconds that one takes at present. If the pace is 0.02 and the size 4 has a cost of 1.5, such a pass takes 0.03 seconds.
"""

import math
from collections import defaultdict, deque
from statistics import median_low

# A size begins with the best of its first passes. A GPU library may use two of them to compile and to record a graph,
# and the third may be disturbed, so there are more unless two times agree.
_FEWEST_FIRST_PASSES, _MOST_FIRST_PASSES = 3, 5
_AGREEMENT = 1.4
_COSTS_KEPT = 21
_PASSES_THAT_SET_THE_PACE = 9
_FEWEST_PASSES_TO_COMPARE_WITH = 4
_SHORT_CONTEXT = 1024  # up to this many tokens, attention is a small part of a pass
_LIFETIMES = (16, 64, 250, 1000, 3000)  # in passes, for a cost that rests on one time, on two, and so on

# A size that has no time is guessed to be rather cheap, so that it gets tried.
_FIRST_GROWTH = 0.45  # time grows by this power of the size, until a second size shows how it does
_STEEPENING = 0.15  # the power rises by this beyond the known sizes
_STEEPEST_GROWTH = 0.7
_DISCOUNT_BETWEEN_SIZES = 0.8

REQUIRED_GAIN = 1.04  # the estimates are rough, and speculation must never lose
ROWS_AT_A_TIME = 4  # in the fastest kernels for quantised weights
_LONGEST_LEAP = 4  # times the largest known size, because a wrong guess at the cost of a large pass wastes much time


def expected_seconds(rows: int, seconds: dict[int, float]) -> float:
    """Return the time of a pass, or a hopeful guess at it. `seconds` must have a size that is not larger."""
    if rows in seconds:
        return seconds[rows]
    below = max(size for size in seconds if size < rows)
    if above := min((size for size in seconds if size > rows), default=None):
        # Between two known sizes, guess a little under the straight line, but no less than the quicker of the two.
        on_line = seconds[below] + (seconds[above] - seconds[below]) * (rows - below) / (above - below)
        return max(on_line * _DISCOUNT_BETWEEN_SIZES, min(seconds[below], seconds[above]))
    # Beyond the largest known size, take time to grow as a power of the size, fitted to the smallest and the largest.
    smallest = min(seconds)
    growth = _FIRST_GROWTH
    if below > smallest:
        growth = max(math.log(seconds[below] / seconds[smallest], below / smallest), 0) + _STEEPENING
    return seconds[below] * math.pow(rows / below, min(growth, _STEEPEST_GROWTH))


def size_to_time(rows: int) -> int:
    """Round up to 1, 2, 3, 4, 8, 12, 16, 24, 32... Each size takes passes to time, and may need its own kernels."""
    if rows < ROWS_AT_A_TIME:
        return rows
    step = ROWS_AT_A_TIME if rows < 16 else 2 * ROWS_AT_A_TIME
    return (rows + step - 1) // step * step


def largest_size_to_try(seconds: dict[int, float]) -> int:
    return _LONGEST_LEAP * max(seconds)


class _Size:
    """The record of the passes that have one number of rows."""

    def __init__(self) -> None:
        self.first_seconds: list[float] = []
        self.costs: deque[float] = deque(maxlen=_COSTS_KEPT)
        self.cost = 0.0  # in plain passes, once it has any `costs`
        self.last_pass = 0

    def add_cost(self, cost: float) -> None:
        self.costs.append(cost)
        self.cost = median_low(self.costs)

    @property
    def lifetime(self) -> int:
        return _LIFETIMES[min(len(self.costs), len(_LIFETIMES)) - 1]

    @property
    def is_warm(self) -> bool:
        times = sorted(self.first_seconds)
        two_agree = len(times) >= _FEWEST_FIRST_PASSES and times[1] < times[0] * _AGREEMENT
        return two_agree or len(times) >= _MOST_FIRST_PASSES


class PassTimes:
    """The costs of the passes that have one number of jobs. The first size that is known counts as the plain one."""

    def __init__(self) -> None:
        self._sizes: defaultdict[int, _Size] = defaultdict(_Size)
        self._plain_rows = 0  # until a size is known
        self._passes = 0
        self._context = 0
        # The rows of the latest passes, each with the time of a plain pass that follows from it.
        self._paces: deque[tuple[int, float]] = deque(maxlen=_PASSES_THAT_SET_THE_PACE)

    def note_context(self, tokens: int) -> None:
        """Forget the pace if the context is twice or half that of the last pass. Costs are ratios, and roughly hold."""
        before, self._context = self._context, max(tokens, _SHORT_CONTEXT)
        if not before / 2 < self._context < before * 2:
            self._paces.clear()
            self._sizes = defaultdict(_Size, {rows: size for rows, size in self._sizes.items() if size.costs})

    def record(self, rows: int, seconds: float) -> None:
        """Learn the size's cost and the pace from one pass. A new size only collects times, until it is warm."""
        if self._plain_rows and rows != self._plain_rows and not self._paces:
            return  # after a leap in the context, there is nothing to compare it with
        size = self._sizes[rows]
        seconds = max(seconds, 1e-9)
        self._passes += 1
        size.last_pass = self._passes
        if not size.costs:
            size.first_seconds.append(seconds)
            if not size.is_warm:
                return
            seconds = min(size.first_seconds)
        if not self._plain_rows:
            self._plain_rows = rows
            size.add_cost(1)
        elif rows != self._plain_rows:
            # A run of passes of one size says nothing about its cost against the others, and only sets the pace.
            paces = [pace for other_rows, pace in self._paces if other_rows != rows]
            if not size.costs or len(paces) >= _FEWEST_PASSES_TO_COMPARE_WITH:
                size.add_cost(seconds / median_low(paces))
        self._paces.append((rows, seconds / size.cost))

    def measured(self) -> dict[int, float]:
        """Return the time of each size at the present pace. A size that is not warm or has expired is doubtful."""
        if not self._paces:
            return {}
        pace = median_low(pace for _, pace in self._paces)
        known, doubtful = {}, {}
        for rows, size in self._sizes.items():
            if not size.costs:
                doubtful[rows] = min(size.first_seconds)
            elif rows == self._plain_rows or self._passes - size.last_pass < size.lifetime:
                known[rows] = size.cost * pace
            else:
                doubtful[rows] = size.cost * pace
        # A disturbance only ever adds time, so a doubtful time is believed if it is below what would be guessed.
        # There is no guess for a size below the plain one.
        return known | {
            rows: time
            for rows, time in doubtful.items()
            if rows < self._plain_rows or time < expected_seconds(rows, known)
        }
