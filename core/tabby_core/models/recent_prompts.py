"""Explains why a long prompt missed the cache, by comparing it with a model's latest prompts of its cache scope."""

from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tabby_core.runtime.prefixes import common_prefix

LONG_MISS = 1024  # a cache miss of fewer tokens than this is not explained
_REMEMBERED = 32


class _Earlier(NamedTuple):
    scope: str
    request_id: str
    tokens: "array[int]"
    started: float  # when the engine began to read it


class Parting(NamedTuple):
    """Where a prompt differs from the earlier one with which it has most in common."""

    request_id: str  # of the earlier one
    earlier: Sequence[int]
    common: int  # in tokens


class RecentPrompts:
    """A model's latest long prompts. It is used on the event loop."""

    def __init__(self) -> None:
        self._prompts: deque[_Earlier] = deque(maxlen=_REMEMBERED)

    def add(self, token_ids: Sequence[int], scope: str, request_id: str, started: float) -> Parting | None:
        """Remember a prompt, and return where it parts from the nearest earlier one, if there is any."""
        if len(token_ids) < LONG_MISS:
            return None
        tokens = array("i", token_ids)
        # Prompts are added as their replies end, so some may have reached the engine after this one.
        earlier = [one for one in reversed(self._prompts) if one.scope == scope and one.started <= started]
        partings = [Parting(one.request_id, one.tokens, common_prefix(one.tokens, tokens)) for one in earlier]
        self._prompts.append(_Earlier(scope, request_id, tokens, started))
        return max(partings, key=lambda parting: parting.common, default=None)
