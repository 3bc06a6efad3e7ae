"""Applies `logit_bias` and the penalties, at a cost that follows the number of distinct tokens that they touch."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tabby_core.api import Sampling
from tabby_core.stepping.runner import Logits


class Penalties:
    """One job's bias and penalties."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        bias = {token: value for token, value in (sampling.logit_bias or {}).items() if 0 <= token < vocab_size}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._repetition = sampling.repetition_penalty
        self._frequency = sampling.frequency_penalty or 0.0
        self._presence = sampling.presence_penalty or 0.0
        self._range = sampling.penalty_range
        self._is_on = bool(bias or self._repetition or self._frequency or self._presence)
        self._in_history, self._in_output = _TokenCounts(), _TokenCounts()

    def applied_to(self, logits: Logits, history: Sequence[int], generated: int) -> Logits:
        """Return the adjusted logits. `history` must be that of the last call with tokens added, or a start of it."""
        if not self._is_on:
            return logits
        logits = logits.copy()
        if len(self._biased):
            logits[self._biased] += self._bias
        start = max(len(history) - self._range, 0) if self._range else 0
        if factor := self._repetition:
            self._in_history.move_to(history, start)
            seen = np.array(self._in_history.tokens)
            values = logits[seen]
            logits[seen] = values * np.where(values > 0, 1 / factor, factor)  # so a factor above 1 lowers either sign
        if self._frequency or self._presence:  # as at OpenAI, these do not count the prompt
            self._in_output.move_to(history, max(start, len(history) - generated))
            amounts = np.array(self._in_output.counts) * self._frequency + self._presence
            logits[np.array(self._in_output.tokens)] -= amounts
        return logits


class _TokenCounts:
    """How often each token occurs in a window at the end of a history. The two arrays have no order and no zeros."""

    def __init__(self) -> None:
        self.tokens, self.counts = array("q"), array("q")
        self._places: dict[int, int] = {}  # in the arrays, by token
        self._start = self._end = 0

    def move_to(self, history: Sequence[int], start: int) -> None:
        """Let the window be `history[start:]`, counting only the tokens that enter it or leave it."""
        if self._start <= start < self._end <= len(history):
            for token in history[self._end :]:
                self._add(token)
            for token in history[self._start : start]:
                self._remove(token)
        else:  # it has moved back, or past all that it held
            counts = Counter(history[start:])
            self.tokens, self.counts = array("q", counts), array("q", counts.values())
            self._places = {token: place for place, token in enumerate(counts)}
        self._start, self._end = start, len(history)

    def _add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self.tokens))
        if place == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1

    def _remove(self, token: int) -> None:
        place = self._places[token]
        self.counts[place] -= 1
        if not self.counts[place]:  # the last entry fills the gap
            self.tokens[place], self.counts[place] = self.tokens[-1], self.counts[-1]
            self._places[self.tokens[place]] = place
            del self._places[token], self.tokens[-1], self.counts[-1]
