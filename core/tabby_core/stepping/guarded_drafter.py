"""Keeps a faulty drafter from costing more than its own job's speed."""

import logging
from collections.abc import Sequence

from tabby_core.api import Draft, Drafter

logger = logging.getLogger(__name__)


class GuardedDrafter:
    """A job's `Drafter`, if it has one. It never raises, and drafts only tokens that the model has."""

    def __init__(self, drafter: Drafter | None, vocab_size: int) -> None:
        self._drafter = drafter
        self._vocab_size = vocab_size

    @property
    def is_working(self) -> bool:
        return self._drafter is not None

    def propose(self, output: Sequence[int], most: int) -> Draft:
        """Return a guess at up to `most` tokens after the job's output so far. It is empty if the drafter fails."""
        if self._drafter is None:
            return Draft()
        try:
            draft = self._drafter.propose(output, most)
            return draft if all(0 <= token < self._vocab_size for token in draft.tokens) else Draft()
        except Exception:
            logger.exception("Drafting failed, so this request goes on without it")
            self._drafter = None
            return Draft()

    def finish(self, output: Sequence[int]) -> None:
        try:
            if self._drafter is not None:
                self._drafter.finish(output)
        except Exception:
            logger.exception("A reply could not be kept for later drafts")
