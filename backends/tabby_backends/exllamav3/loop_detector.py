"""Finds where a reply has become one phrase repeated, for `loop_detect_window`.

The library's own detector has no window, and needs over a thousand tokens.
"""

import numpy as np

from tabby_core.api import ApiError

FEWEST_REPEATS = 2


class LoopDetector:
    """Watches one job's tokens."""

    def __init__(self, window: int, max_tokens: int) -> None:
        if window <= FEWEST_REPEATS:
            message = f"loop_detect_window must be 0, or more than {FEWEST_REPEATS}."
            raise ApiError(message, param="loop_detect_window")
        # A window that is longer than the reply could never fill, and would waste memory.
        longest_period = window // FEWEST_REPEATS if window < max_tokens else 0
        periods = np.arange(1, longest_period + 1)
        # A period is the length of a phrase. It fills the window once all the tokens after its first copy repeat.
        self._needed = window - periods
        self._recent = np.full(len(periods), -1)  # The newest token is first.
        self._matches = np.zeros(len(periods), int)  # For each period, how many tokens in a row have repeated.

    def end_of_loop(self, token_ids: list[int]) -> int | None:
        """Take further tokens. If a loop fills the window, return how many of them it took to do that."""
        for count, token_id in enumerate(token_ids, 1):
            self._matches = (self._matches + 1) * (self._recent == token_id)
            self._recent = np.concatenate(([token_id], self._recent))[:-1]
            if (self._matches >= self._needed).any():
                return count
        return None
