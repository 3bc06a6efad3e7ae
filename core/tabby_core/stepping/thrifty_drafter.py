"""Bounds what a job's drafter can cost, if it fails or finds nothing.

A search of a long prompt takes a tenth of a millisecond or more, and in free prose it follows every token and finds
nothing. That is nothing beside a CPU's pass, but it shows beside a fast one. So after many poor drafts in a row, a job
searches only as often as its allowance pays for.
"""

import logging
import time
from collections.abc import Sequence

from tabby_core.api import Draft, Drafter

logger = logging.getLogger(__name__)

SHARE_FOR_SEARCHES = 0.02  # of a pass's time, which drafters may use while they find nothing to copy

_POOR_BELOW = 0.5  # expected tokens
_POOR_DRAFTS_BEFORE_SKIPPING = 16
_LONGEST_WAIT = 6  # in passes, which is how late a copy may be noticed


class ThriftyDrafter:
    """A job's `Drafter`, if it has one. It never raises, and drafts only tokens that the model has."""

    def __init__(self, drafter: Drafter | None, vocab_size: int) -> None:
        self._drafter = drafter
        self._vocab_size = vocab_size
        self._poor_drafts = 0
        self._passes_waited = 0
        self._seconds = 0.0  # what the last search took

    @property
    def is_working(self) -> bool:
        return self._drafter is not None

    def propose_within(self, allowance: float, output: Sequence[int], most: int) -> Draft:
        """Search for a draft, or skip this pass. Fruitless searches may take `allowance` seconds a pass on average."""
        self._passes_waited += 1
        is_paid_for = self._passes_waited * allowance >= self._seconds or self._passes_waited >= _LONGEST_WAIT
        if self._poor_drafts >= _POOR_DRAFTS_BEFORE_SKIPPING and not is_paid_for:
            return Draft()
        return self._search(output, most)

    def search_if_skipped(self, output: Sequence[int], most: int) -> None:
        """Make up for a skipped search while the pass runs. The draft is too late, but a good one ends the skipping."""
        if self._passes_waited:
            self._search(output, most)

    def finish(self, output: Sequence[int]) -> None:
        try:
            if self._drafter is not None:
                self._drafter.finish(output)
        except Exception:
            logger.exception("A reply could not be kept for later drafts")

    def _search(self, output: Sequence[int], most: int) -> Draft:
        started = time.perf_counter()
        try:
            draft = Draft() if self._drafter is None else self._drafter.propose(output, most)
            if not all(0 <= token < self._vocab_size for token in draft.tokens):
                draft = Draft()
        except Exception:
            logger.exception("Drafting failed, so this request goes on without it")
            self._drafter = None
            draft = Draft()
        self._seconds, self._passes_waited = time.perf_counter() - started, 0
        self._poor_drafts = self._poor_drafts + 1 if sum(draft.chances) < _POOR_BELOW else 0
        return draft
