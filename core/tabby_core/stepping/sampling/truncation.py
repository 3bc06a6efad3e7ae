"""The samplers that cut a distribution short: top-k, top-p, min-p and typical, in that order. Each leaves a token."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tabby_core.api import Sampling
from tabby_core.stepping.runner import Logits
from tabby_core.stepping.sampling.row import Ids, Row, places_of_largest


class Truncation:
    """One job's truncating samplers."""

    def __init__(self, sampling: Sampling) -> None:
        self._top_k, self._top_p, self._min_p = sampling.top_k, sampling.top_p, sampling.min_p
        self._is_typical = sampling.typical is not None
        self._stages: list[Callable[[Row], Ids]] = []
        if sampling.top_k:
            self._stages.append(partial(Row.largest, count=sampling.top_k))
        for stage, share in ((_top_p, sampling.top_p), (_min_p, sampling.min_p), (_typical, sampling.typical)):
            if share is not None:
                self._stages.append(partial(stage, share=share))

    def kept(self, row: Row) -> Ids:
        """Return the tokens that are left. Call it only after `surely_keeps` has said False."""
        ids = self._stages[0](row)
        for stage in self._stages[1:]:
            ids = ids[stage(Row(row.logits[ids], row.temperature))]
        return ids

    def surely_keeps(self, row: Row, token: int, *, is_masked: bool) -> bool:
        """Return True if the likelier tokens alone show that `kept` has this one. False means only that they do not.

        Unless the row `is_masked` already, True holds under any mask that allows the token. A mask only removes tokens,
        and each that it removes from ahead of this one makes this one safer.
        """
        if self._is_typical:  # that may cut even the best token
            return False
        if is_masked and self._top_k:  # `kept` is then as quick
            return False
        logit = float(row.logits[token])
        score = (logit - row.best) / row.temperature
        if self._min_p and score < math.log(self._min_p):
            return False
        if not self._top_k and self._top_p is None:
            return True
        leaders = row.reaching(logit)  # this token, and all that are at least as likely
        if len(leaders) == 1:
            return True
        if self._top_k and len(leaders) > self._top_k:
            return False
        if self._top_p is None:
            return True
        # Top-p keeps a token if those ahead of it hold less than their share of the total. `least_total` is a quick
        # lower bound for that total. A mask that is still to come may remove all but the leaders, so `held` is one too.
        held = float(row.weights(row.logits[leaders]).sum())
        ahead = held - math.exp(score)
        if is_masked:
            return ahead < self._top_p * row.least_total or ahead < self._top_p * row.total
        return ahead < self._top_p * held


def _top_p(row: Row, share: float) -> Ids:
    ids = row.reaching_score(_floor_for(row, share))
    return _first_holding(row, ids, row.logits[ids], share)


def _min_p(row: Row, share: float) -> Ids:
    return row.reaching_score(_log(share))


def _typical(row: Row, share: float) -> Ids:
    """Keep the tokens whose surprise is nearest to the entropy, which are those whose score is nearest to the mean."""
    mean = float((row.all_weights * row.all_scores).sum()) / row.total
    # The tokens from the floor up to the best hold enough, so none is kept that is further from the mean than both.
    # The best has a score of 0, so `2 * mean` is as far below the mean as the best is above it.
    ids = row.reaching_score(min(_floor_for(row, share), 2 * mean))
    return _first_holding(row, ids, -np.abs(row.all_scores[ids] - mean), share)


def _floor_for(row: Row, share: float) -> float:
    """Return a score above which the tokens hold at least this share, so that the others need no sorting."""
    # Even if every token had this score, together they would hold only `1 - share`.
    return min(_log((1 - share) * row.total / len(row.logits)), 0)


def _first_holding(row: Row, ids: Ids, merits: Logits, share: float) -> Ids:
    """Return the fewest of these tokens, in order of merit, that hold this share of the row's weight."""
    ids_by_merit = ids[(-merits).argsort()]
    held = row.all_weights[ids_by_merit].astype(np.float64).cumsum()
    count = int(held.searchsorted(share * row.total)) + 1
    return ids[places_of_largest(merits, count)]


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf
