"""Drafts with a second, smaller model that has the same vocabulary."""

from array import array
from collections.abc import Sequence

import numpy as np

from tabby_core.api import Draft
from tabby_core.stepping.prefix_cache import CacheSlot, PrefixCache
from tabby_core.stepping.runner import Feed, Logits, Runner

_LOWEST_CHANCE = 0.35  # a further token costs a pass of the draft model, so an unlikely one is not drafted


def likeliest(logits: Logits) -> tuple[int, float]:
    """Return the likeliest token and its probability."""
    token = int(logits.argmax())
    return token, 1 / float(np.exp(logits - logits[token]).sum())


class DraftModel:
    """Continues tokens greedily on the small model. A backend's `Runner` makes it, and calls it from its `draft`."""

    def __init__(self, runner: Runner, vocab_size: int, most_tokens: int) -> None:
        """`runner` runs the small model. `vocab_size` is that of the large model."""
        self._runner = runner
        self._cache = PrefixCache(runner)
        self._vocab_size = vocab_size
        self._most_tokens = most_tokens

    def draft(self, tokens: Sequence[int], most: int, scope: str = "") -> Draft:
        """Return up to `most` tokens to follow these, each with the chance that the draft is right up to there."""
        most = min(most, self._most_tokens)
        known = array("i", tokens)
        if len(known) + most > self._runner.sizes.context or np.asarray(known).max() >= self._runner.vocab_size:
            return Draft()  # the small model's context is too short, or it lacks one of the tokens
        slot = self._cache.acquire(self._cache.match(known, scope))
        drafted: list[int] = []
        chances: list[float] = []
        chance_so_far = 1.0
        try:
            unread: Sequence[int] = known[len(slot.tokens) :]
            while len(drafted) < most and chance_so_far >= _LOWEST_CHANCE:
                token, chance = likeliest(self._read(slot, unread)[: self._vocab_size])
                unread = [token]
                drafted.append(token)
                chance_so_far *= chance
                chances.append(chance_so_far)
        except Exception:
            self._cache.roll_back(slot)
            raise
        finally:
            self._cache.release(slot)
        return Draft(drafted, chances)

    def _read(self, slot: CacheSlot, tokens: Sequence[int]) -> Logits:
        """Append tokens to the slot, a chunk in each pass, and return the logits that follow the last."""
        size = self._runner.sizes.chunk
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            self._cache.make_room(len(chunk))
            is_last = start + size >= len(tokens)
            rows = self._runner.forward([Feed(slot.number, len(slot.tokens), chunk, wants_logits=is_last)])
            self._cache.extend(slot, chunk)
        return rows[0]
